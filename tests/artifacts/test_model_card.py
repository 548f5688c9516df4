"""The model card has the hub's metadata, and shows users' text literally."""

from dataclasses import replace

from huggingface_hub import ModelCard

from muap_fast.artifacts.adapter import load_adapter
from muap_fast.artifacts.model_card import render_model_card
from muap_fast.evaluation.estimate import describe_missing_estimate


def test_local_backbone_is_not_declared_as_base_model(tiny_run):
    model_card = ModelCard.load(tiny_run.folder / "README.md")
    assert model_card.data.to_dict().keys() == {"library_name", "tags", "pipeline_tag", "model-index"}
    (result,) = model_card.data.eval_results
    assert (result.task_type, result.dataset_split, result.dataset_config) == (
        "image-classification",
        "test",
        "missing both 0.6",
    )
    assert (result.metric_type, result.metric_value) == ("accuracy", round(tiny_run.metrics["test"]["accuracy"], 4))
    assert "pip install .  " in model_card.text and "whether a given image" in model_card.text
    assert "# muap adapter, head fusion\n" in model_card.text
    assert f"| all | 15 | {tiny_run.metrics['test']['accuracy']:.3f} |" in model_card.text


def test_hub_backbone_is_base_model_and_labels_are_escaped(tiny_run):
    adapter = load_adapter(str(tiny_run.folder))
    adapter = replace(
        adapter,
        backbone=replace(adapter.backbone, name="owner/model"),
        labels=replace(adapter.labels, names=("{{ 1 }}", "a\n---\nb", "<b>")),
    )
    model_card = ModelCard(render_model_card(adapter, tiny_run.metrics))
    assert model_card.data.base_model == "owner/model"
    assert r"Labels: \{\{ 1 \}\}, a --- b, \<b\>." in model_card.text


def test_default_abstention_is_stated(tiny_run):
    adapter = load_adapter(str(tiny_run.folder))
    assert "`None`" not in render_model_card(adapter, tiny_run.metrics)
    model_card = render_model_card(replace(adapter, decisions={"min_confidence": 0.625}), tiny_run.metrics)
    assert "```\n\nBelow a confidence of 0.625 the prediction is `None`" in model_card


def test_text_adapter_without_an_estimate_has_no_model_index(tiny_run):
    adapter = replace(load_adapter(str(tiny_run.folder)), modalities=("text",), trained_on=None)
    metrics = tiny_run.metrics | {"estimate": describe_missing_estimate("no labeled split")}
    model_card = ModelCard(render_model_card(adapter, metrics))
    assert model_card.data.pipeline_tag == "text-classification" and "model-index" not in model_card.data.to_dict()
    assert "whether a given image" not in model_card.text
