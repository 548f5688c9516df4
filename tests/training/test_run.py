"""The files that a run writes, and its behavior on errors."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import muap_fast
from muap_fast.artifacts.checkpoint import load_checkpoint
from muap_fast.engine import layer
from muap_fast.errors import DeviceError, NumericalError, OutputError
from muap_fast.evaluation.selection import Validation
from muap_fast.training.monitoring.profiling import format_time_tables
from muap_fast.training.scoring import Scorer
from muap_fast.training.step.train_step import TrainStep
from muap_kernels.dispatch.operation import make_untuned_operation
from muap_kernels.ops import residual_norm
from tests.support import tiny
from tests.support.run_comparison import load_weights


def test_adapter_tensors_have_public_names_and_shapes(tiny_run):
    shapes = {name: list(tensor.shape) for name, tensor in load_weights(tiny_run).items()}
    expected = {
        "pooler.weight": [48, 48],
        "pooler.bias": [48],
        "classifier.out.weight": [3, 96],
        "classifier.out.bias": [3],
    }
    expected |= {"classifier.hidden.weight": [96, 48], "classifier.hidden.bias": [96]}
    expected |= {"classifier.norm.weight": [96], "classifier.norm.bias": [96]}
    for modality in ("text", "image"):
        expected |= {f"prompts.{modality}": [2, 3, 48], f"f_missing.{modality}.weight": [2, 48, 48]}
        expected |= {f"f_missing.{modality}.{name}": [2, 48] for name in ("norm_weight", "norm_bias", "bias")}
    assert shapes == expected
    metadata = json.loads((tiny_run.folder / "adapter.json").read_text())
    assert (metadata["format_version"], metadata["labels"], metadata["max_text_len"]) == (
        3,
        ["a", "b", "c"],
        40,
    )


def test_metrics_log_events_and_model_card_agree(tiny_run):
    metrics = json.loads((tiny_run.folder / "metrics.json").read_text())
    log = tiny.read_log(tiny_run.folder)
    assert metrics == tiny_run.metrics
    counts = {name: scores["samples"] for name, scores in metrics["test"]["by_case"].items()}
    assert counts == {"complete": 6, "text_missing": 5, "image_missing": 4}
    assert [record["step"] for record in log] == list(range(1, 13))
    validated = {record["step"]: (record["val_accuracy"], record["step"]) for record in log if "val_loss" in record}
    assert list(validated) == [4, 8, 12]
    assert metrics["best_step"] == max(validated, key=validated.get)

    events = EventAccumulator(str(tiny_run.folder / "tensorboard")).Reload()
    for name in ("loss", "kl", "lr", "gradient_norm", "samples_per_second", "tflops", "memory_gib", "data_seconds"):
        assert [event.value for event in events.Scalars(f"train/{name}")] == pytest.approx(
            [record[name] for record in log]
        )
    assert [event.value for event in events.Scalars("train/phase")][:6] == [0, 1, 2, 2, 2, 0]
    assert (
        f"| text missing | 5 | {metrics['test']['by_case']['text_missing']['accuracy']:.3f} |"
        in (tiny_run.folder / "README.md").read_text()
    )


def test_adapter_has_best_weights_and_later_step_wins_tie(tiny_settings, monkeypatch):
    accuracies = iter([0.2, 0.9, 0.9, 0.5])
    original_validate = Scorer.validate_weights
    monkeypatch.setattr(
        Scorer,
        "validate_weights",
        lambda self: Validation(original_validate(self).scores | {"accuracy": next(accuracies)}, None),
    )
    run = muap_fast.train(**tiny_settings | {"epochs": 4}, baselines=False, calibrate=False)
    assert run.metrics["best_step"] == 12
    evaluation = muap_fast.evaluate(run, data=tiny_settings["data"], split="val", precision="fp32")["results"][0]
    logged = {record["step"]: record["val_loss"] for record in tiny.read_log(run.folder) if "val_loss" in record}
    assert [step for step, loss in logged.items() if loss == pytest.approx(evaluation["loss"], rel=1e-5)] == [12]


@pytest.mark.parametrize(
    ("label", "task", "metric"),
    [
        (lambda index: int(index % 3 == 0), None, "auroc"),
        (lambda index: ["a|b", "b", "c"][index % 3], "multilabel", "f1_macro"),
    ],
)
def test_binary_and_multilabel_tasks_are_learned(tiny_settings, tmp_path, label, task, metric):
    data = tiny.write_data(tmp_path / "data", label)
    for file in data.glob("*.csv"):  # Keeps only the word that determines the class.
        rows = [f"{row['image']},{row['text'].split()[0]},{row['label']}" for row in tiny.read_csv(file)]
        file.write_text("\n".join(["image,text,label", *rows]))
    overrides = {"data": data, "task": task, "missing": "image", "missing_rate": 1, "epochs": 12, "lr": 3e-3}
    metrics = muap_fast.train(**tiny_settings | overrides).metrics
    assert metrics["headline"] == metric
    assert metrics["test"][metric] == metrics["test"]["by_case"]["image_missing"][metric] == 1


def test_unlabeled_test_split_gets_predictions_and_single_class_is_reported(tiny_settings, tmp_path, capfd):
    data = tiny.write_data(tmp_path / "data", lambda index: index % 2, {"train": 8})
    tiny.write_data(data, lambda index: 1, {"val": 3})
    (data / "test.csv").write_text("id,text,image\n007,two three,\n=1+1,,train0.png\n")
    run = muap_fast.train(**tiny_settings | {"data": data})
    output = capfd.readouterr().err
    assert "only one class" in output and ", validation loss " in output
    assert run.metrics["val"]["auroc"] is None and "test" not in run.metrics
    rows = tiny.read_csv(run.folder / "predictions.csv")
    assert [(row["id"], row["case"]) for row in rows] == [("007", "image_missing"), ("'=1+1", "text_missing")]


def test_config_file_reproduces_run(tiny_run, tmp_path):
    repeated = muap_fast.train(config=tiny_run.folder / "settings.json", output=tmp_path)
    torch.testing.assert_close(load_weights(repeated), load_weights(tiny_run), atol=0, rtol=0)


def test_new_run_never_overwrites_existing_files(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = tiny_settings | {"output": None, "max_steps": 0}
    first, second = (muap_fast.train(**settings).folder for _ in range(2))
    assert first != second
    assert muap_fast.train(**settings, resume=True).folder == second
    with pytest.raises(OutputError, match="already holds a run"):
        muap_fast.train(**settings | {"output": first})
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(OutputError, match=r"would overwrite README\.md"):
        muap_fast.train(**settings | {"output": "."}, resume=True)
    assert (tmp_path / "README.md").read_text() == "mine"


def inject_overflow(monkeypatch, step_number):
    """Makes the gradients of one step infinite. `step_number` counts from 1."""
    original_step = TrainStep.step

    def scale_by_infinity(micro_batch):
        return lambda parameters, grad_scale: micro_batch(parameters, grad_scale * torch.inf)

    def step_with_overflow(train_step, batch, *args):
        if batch.step_index + 1 == step_number:
            batch = replace(batch, micro_batches=map(scale_by_infinity, batch.micro_batches))
        return original_step(train_step, batch, *args)

    monkeypatch.setattr(TrainStep, "step", step_with_overflow)


def test_non_finite_gradient_stops_run_and_keeps_checkpoint_valid(tiny_settings, tiny_run, monkeypatch, device):
    with monkeypatch.context() as patch:
        inject_overflow(patch, 7)
        with pytest.raises(NumericalError, match="gradient of step 7 isn't finite"):
            muap_fast.train(**tiny_settings)
    assert load_checkpoint(tiny_settings["output"] / "checkpoint.safetensors").step == 4
    torch.testing.assert_close(
        load_weights(muap_fast.train(**tiny_settings, resume=True)), load_weights(tiny_run), atol=0, rtol=0
    )


def test_fp16_overflow_skips_one_step(tiny_settings, monkeypatch, device):
    inject_overflow(monkeypatch, 3)
    states = []
    for max_steps in (2, 3, 6):
        run = muap_fast.train(**tiny_settings | {"precision": "fp16"}, max_steps=max_steps, resume=True)
        states.append(load_checkpoint(run.folder / "checkpoint.safetensors"))
    before, skipped, later = states
    assert skipped.optimizer.pop("loss_scale") == before.optimizer.pop("loss_scale") / 2
    assert (before.optimizer.pop("good_steps"), skipped.optimizer.pop("good_steps")) == (2, 0)
    torch.testing.assert_close((skipped.weights, skipped.optimizer), (before.weights, before.optimizer), atol=0, rtol=0)
    assert later.optimizer["head.pooler.bias/step"] == 5
    assert [record["phase"][0] for record in tiny.read_log(run.folder)] == list("tiaaat")


def test_incorrect_kernel_fails_before_first_step(tiny_settings, monkeypatch, device):
    def launch_with_wrong_epsilon(stream, branch, dropout, epsilon):
        return residual_norm.launch_forward(stream, branch, dropout, 1.0)

    monkeypatch.setattr(
        layer,
        "RESIDUAL_NORM",
        make_untuned_operation("residual norm", residual_norm.compute_reference, launch_with_wrong_epsilon),
    )
    with pytest.raises(DeviceError, match=r"residual norm differs .* kernels='torch'"):
        muap_fast.train(**tiny_settings, kernels="triton")
    assert tiny.read_log(tiny_settings["output"]) == []


def test_profile_has_trace_and_time_tables(tiny_settings, device):
    directory = muap_fast.train(**tiny_settings | {"epochs": 4}, profile=True, graphs=False).folder / "profile"
    names = {event["name"] for event in json.loads((directory / "trace.json").read_text())["traceEvents"]}
    assert {"text step", "image step", "alignment step", "layer 3", "layer 0 backward", "optimizer"} <= names
    regions = (directory / "steps.md").read_text().split("\n\n")[1]
    assert "| layer backward |" in regions
    assert "| evaluation |" in regions


def test_profile_counts_layers_inside_validation_once():
    def make_event(name, self_time, total_time, parent=None, annotation=True):
        times = {
            "self_cpu_time_total": self_time,
            "cpu_time_total": total_time,
            "device_type": torch.autograd.DeviceType.CPU,
        }
        return SimpleNamespace(name=name, is_user_annotation=annotation, cpu_parent=parent, **times)

    step = make_event("text step", 5, 30)
    evaluation = make_event("evaluation", 10, 70)
    layers = make_event("layer 0", 5, 25, step), make_event("layer 0", 0, 60, evaluation)
    matmuls = make_event("mm", 20, 20, layers[0], False), make_event("mm", 60, 60, layers[1], False)
    regions = format_time_tables([step, evaluation, *layers, *matmuls], on_gpu=False).split("\n\n")[1]
    assert re.findall(r"\| (\w+) \|.* ([\d.]+)%", regions) == [("evaluation", "70.0"), ("layer", "25.0")]
