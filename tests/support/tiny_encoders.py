"""Untrained text encoders and image encoders of several architectures, in the hub's layout."""

import json

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from muap_fast.backbones.pretrained import silence_transformers
from muap_fast.backbones.random_vilt import save_with_random_weights
from tests.support import tiny

POSITIONS = 26
TEXT_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 56, "num_hidden_layers": 3}
TEXT_SIZES |= {"max_position_embeddings": POSITIONS}
# By name: transformers' class, and the keywords of its config. The first classes have a task's head and no pooler.
TEXT_MODELS = {
    "roberta": ("RobertaForMaskedLM", TEXT_SIZES | {"layer_norm_eps": 1e-5}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", TEXT_SIZES),
    "bert": ("BertModel", TEXT_SIZES),
    "distilbert": (
        "DistilBertModel",
        {"dim": 32, "n_heads": 2, "hidden_dim": 56, "n_layers": 3, "max_position_embeddings": POSITIONS},
    ),
    "mpnet": ("MPNetModel", TEXT_SIZES),
    "t5": ("T5Model", {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}),
    "gpt2": ("GPT2Model", {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": POSITIONS}),
}
CROP = {"do_center_crop": True, "crop_size": {"height": 12, "width": 12}}
SQUARE = {"size": {"height": 12, "width": 12}}
# By name: the same, and then the class and the keywords of its image processor.
IMAGE_MODELS = {
    "vit": ("ViTForImageClassification", tiny.SIZES, "ViTImageProcessorPil", SQUARE),
    "dinov2": (
        "Dinov2Model",
        {"hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 4, "image_size": 20, "patch_size": 4},
        "BitImageProcessorPil",
        CROP | {"size": {"shortest_edge": 15}},
    ),
    "resnet": (
        "ResNetModel",
        {"embedding_size": 8, "hidden_sizes": [16, 40], "depths": [1, 1]},
        "ConvNextImageProcessorPil",
        {"size": {"shortest_edge": 12}, "crop_pct": 0.8},
    ),
    "deit": ("DeiTModel", tiny.SIZES, "DeiTImageProcessorPil", CROP | {"size": {"height": 16, "width": 16}}),
    "vit_mae": ("ViTMAEModel", tiny.SIZES, "ViTImageProcessorPil", SQUARE),
    "mobilevit": ("ViTModel", tiny.SIZES, "MobileViTImageProcessorPil", CROP | {"size": {"shortest_edge": 12}}),
}


def _write_model(directory, class_name, config_values, seed):
    model_class = getattr(transformers, class_name)
    with silence_transformers():
        save_with_random_weights(model_class, model_class.config_class(**config_values), directory, seed)


def write_text_encoder(directory, name, seed=0, **config_changes):
    vocabulary = {word: index for index, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *tiny.WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if name != "gpt2":
        special_tokens = [("<s>", 0), ("</s>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=special_tokens)
    class_name, config_values = TEXT_MODELS[name]
    token_config = {"vocab_size": len(vocabulary), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    _write_model(directory, class_name, config_values | token_config | config_changes, seed)
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")
    wrapper.save_pretrained(directory)
    return directory


def write_image_encoder(directory, name, seed=0, **config_changes):
    class_name, config_values, processor_name, processor_values = IMAGE_MODELS[name]
    _write_model(directory, class_name, config_values | config_changes, seed)
    getattr(transformers, processor_name)(**processor_values).save_pretrained(directory)
    return directory


def write_sentence_files(directory, pooling, later_modules=("Normalize",), max_seq_length=16, **transformer_config):
    """Makes the text encoder in `directory` a sentence-transformers model. `pooling` is the config of that module."""
    class_names = ["Transformer", "Pooling", *later_modules]
    modules = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(class_names)
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir(exist_ok=True)
    (directory / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    transformer_config["max_seq_length"] = max_seq_length
    (directory / "sentence_bert_config.json").write_text(json.dumps(transformer_config))
    return directory


class EncoderDirectories(dict):
    """Writes each encoder under `root` when it is first looked up. "sentence" is a BERT with a normalized mean."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def __missing__(self, name):
        directory = self.root / name
        if name == "sentence":
            write_sentence_files(write_text_encoder(directory, "bert", seed=1), {"pooling_mode_mean_tokens": True})
        elif name in TEXT_MODELS:
            write_text_encoder(directory, name)
        else:
            write_image_encoder(directory, name)
        self[name] = directory
        return directory
