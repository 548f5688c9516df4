"""The names of the files and subdirectories in a run directory."""

ADAPTER = "adapter.json"
ADAPTER_TENSORS = "adapter.safetensors"
MODEL_CARD = "README.md"
SETTINGS = "settings.json"
SPLIT = "split.json"
CHECKPOINT = "checkpoint.safetensors"
LOG = "log.jsonl"
METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"  # of an unlabeled test split
SCORED_PREDICTIONS = {"val": "val_predictions.csv", "test": "test_predictions.csv"}  # by labeled split
CROSS_FITTED_LOGITS = "cross_fitted_logits.npy"
BAD_ROWS = "bad_rows.csv"

# Subdirectories.
EVENTS = "tensorboard"
PROFILE = "profile"
DEMO = "demo"
FUSION_SEARCH = "fusion-search"
INIT_FROM = "init_from"  # holds a copy of the adapter that the run started from
LORA_FROM = "lora_from"  # holds a copy of the peft adapter that the run started from

# A new run refuses a directory that has an entry with one of these names.
RESERVED_NAMES = (
    SETTINGS,
    CHECKPOINT,
    LOG,
    METRICS,
    MODEL_CARD,
    PREDICTIONS,
    *SCORED_PREDICTIONS.values(),
    BAD_ROWS,
    ADAPTER,
    ADAPTER_TENSORS,
    FUSION_SEARCH,
    INIT_FROM,
    LORA_FROM,
    SPLIT,
    CROSS_FITTED_LOGITS,
)
