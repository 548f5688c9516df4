"""The adapter's `README.md`, as a model card for the Hugging Face Hub."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from muap_fast.artifacts.adapter import Adapter
from muap_fast.config.model import LoraOptions, ModelOptions, get_method_fields
from muap_fast.evaluation.descriptions import SELECTION_WARNING, describe_estimate, describe_probe_result
from muap_fast.storage.escaping import escape_markdown
from muap_fast.storage.markdown import format_markdown_table

TEMPLATE_FILE = "model_card.md.jinja"


class _Usage(NamedTuple):
    inputs: str  # what the adapter classifies
    arguments: str  # of an example call of `predict`
    task: str = "image-classification"  # The hub has no task for classifying an image with its text.


_USAGE_BY_MODALITIES: dict[tuple[str, ...], _Usage] = {
    ("text", "image"): _Usage(
        "an image with its text, or either alone,", 'texts=["a caption", None], images=[None, "image.jpg"]'
    ),
    ("text",): _Usage("a text, and ignores images,", 'texts=["a caption"]', "text-classification"),
    ("image",): _Usage("an image, and ignores texts,", 'images=["image.jpg"]'),
}


def _format_title(options: ModelOptions) -> str:
    """Returns the method with the settings that it declares, such as "muap adapter, cross fusion"."""
    phrases = [f"{options.method} adapter"]
    has_no_factors = isinstance(options, LoraOptions) and not options.lora_layer_count
    for name in get_method_fields(options.method):
        if has_no_factors and name in LoraOptions.model_fields:
            continue
        value = getattr(options, name)
        noun = name.replace("_", " ")
        phrases.append(f"{value} {noun}" if isinstance(value, str) else f"{noun} {value}")
    return ", ".join(phrases)


def _describe_weights(adapter: Adapter, metrics: Mapping[str, Any]) -> str:
    if selected_names := [entry["name"] for entry in metrics.get("leaderboard", ()) if entry["selected"]]:
        description = f"It holds the candidate {selected_names[0]}."
        if any(name.endswith(".landmarks") and len(tensor) for name, tensor in adapter.tensors.items()):
            description += (
                " **It contains feature vectors of individual training samples**, from which their labels, and"
                " something of their texts and images, can be inferred. Share it only as you would share that data."
            )
        if adapter.vocabularies:
            description += " **It also contains words of the training texts**, each of which is in at least two."
        return description
    if adapter.options.method == "probe" and "probe" in metrics:
        return "It holds a linear probe."
    return f"It holds the weights after step {metrics['best_step']:,} of {metrics['total_steps']:,}."


def _format_score_table(metrics: Mapping[str, Any], split_name: str) -> str | None:
    """Returns the primary metric on subsets of the split `split_name`, or None if `metrics` has no scores for it."""
    if split_name not in metrics:
        return None
    split_scores = metrics[split_name]
    scores_by_subset = {case.replace("_", " "): scores for case, scores in split_scores["by_case"].items()}
    scores_by_subset["all"] = split_scores
    for modality_name, scores in split_scores.get("without", {}).items():
        scores_by_subset[f"without {modality_name}"] = scores
    if unseen_scores := metrics["overlap"][split_name].get("rest"):
        scores_by_subset["all that training didn't see"] = unseen_scores

    primary_metric = metrics["headline"]
    rows = []
    for subset, scores in scores_by_subset.items():
        value = scores.get(primary_metric)
        rows.append([subset, f"{scores['samples']:,}", "" if value is None else f"{value:.3f}"])
    return format_markdown_table(["Case", "Samples", primary_metric], rows)


def _list_disclosures(adapter: Adapter) -> list[str]:
    """Returns a sentence for each thing besides the weights that `adapter` has of its training data."""
    sentences = []
    if adapter.trained_on:
        sentences.append("It has hashes that tell whether a given image or text was in the training data.")
    if adapter.placeholder_images:
        sentences.append('It has a coarse signature of the training data\'s repeated "no photo" image.')
    if adapter.extra_schema.feature_columns:
        sentences.append("It has the names, statistics and categories of the training data's feature columns.")
    return sentences


def _describe_abstention(adapter: Adapter) -> str | None:
    if min_confidence := adapter.decision_rule.min_confidence:
        return f"Below a confidence of {min_confidence:.3g} the prediction is `None`, unless `min_confidence=0`."
    return None


def _list_evaluation_results(adapter: Adapter, metrics: Mapping[str, Any], task: str) -> list[EvalResult] | None:
    """Returns the run's estimate for the hub's `model-index`, or None without one. The data's name could be a path."""
    estimate = metrics["estimate"]
    if estimate["value"] is None:
        return None
    dataset_name = metrics.get("benchmark") or "custom"
    pattern, rate = adapter.data.get("missing"), adapter.data.get("missing_rate")
    result = EvalResult(
        task_type=task,
        dataset_type=dataset_name,
        dataset_name=dataset_name,
        dataset_config=f"missing {pattern} {rate:g}" if rate else None,
        dataset_split="test" if estimate["source"] == "test" else "validation",
        metric_type=metrics["headline"],
        metric_value=round(estimate["value"], 4),
    )
    return [result]


def render_model_card(adapter: Adapter, metrics: Mapping[str, Any], repo_id: str | None = None) -> str:
    """Returns the Markdown that describes `adapter` and its run's `metrics`. It contains no local path.

    `repo_id` is the hub repository that the card is for.
    """
    backbone = adapter.backbone
    model_names = [model.name for model in backbone.encoders or [backbone]]
    hub_ids = [name for name in model_names if not name.startswith(("/", "./"))]  # A stored local name is relative.
    inputs, arguments, task = _USAGE_BY_MODALITIES[adapter.modalities]
    if column_names := adapter.extra_schema.column_names:
        inputs += f" with the columns {', '.join(map(escape_markdown, column_names))},"
        arguments = 'data="table.csv"'
    if backbone.regions == "files":
        arguments += ', region_features="features"'
    hub_metadata = ModelCardData(
        library_name="muap-fast",
        tags=["prompt-tuning", "missing-modality"],
        base_model=hub_ids if len(hub_ids) > 1 else next(iter(hub_ids), None),
        base_model_relation="adapter" if hub_ids else None,
        pipeline_tag=task,
        model_name=repo_id.partition("/")[2] if repo_id else _format_title(adapter.options),
        eval_results=_list_evaluation_results(adapter, metrics, task),
    )
    model_card = ModelCard.from_template(
        hub_metadata,
        template_str=files("muap_fast.artifacts").joinpath(TEMPLATE_FILE).read_text(encoding="utf-8"),
        title=escape_markdown(_format_title(adapter.options)),
        inputs=inputs,
        arguments=arguments,
        backbone=escape_markdown(" and ".join(name if name in hub_ids else Path(name).name for name in model_names)),
        fingerprint=backbone.fingerprint[:12],
        weights=" ".join([_describe_weights(adapter, metrics), *_list_disclosures(adapter)]),
        location=repo_id or "this directory, or its hub id",
        labels=", ".join(map(escape_markdown, adapter.labels.names)),
        abstention=_describe_abstention(adapter),
        estimate=" ".join([describe_estimate(metrics), *describe_probe_result(metrics)]),
        test_table=_format_score_table(metrics, "test"),
        validation_table=_format_score_table(metrics, "val"),
        selection_warning=SELECTION_WARNING,
    )
    return f"{model_card}\n"
