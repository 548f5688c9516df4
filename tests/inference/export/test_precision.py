"""Exports in fp16 and int8, the check of int8 on validation samples, and the omission of unused towers."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ConfigError, DataError
from muap_fast.inference.export.errors import UnsupportedExportError
from tests.support import tiny
from tests.support.exports import SAMPLES, assert_same_predictions, script, write_random_adapter
from tests.support.predictions import get_probabilities

ir = pytest.importorskip("onnx_ir")
quantization = pytest.importorskip("muap_fast.inference.export.quantization", exc_type=ImportError)
validation_set = pytest.importorskip("muap_fast.inference.export.validation_set", exc_type=ImportError)
pytestmark = pytest.mark.usefixtures("cached_conversion")

TEXTS, IMAGES = zip(*SAMPLES, strict=True)
# With these sizes, the linear layers hold most of the weights, as they do in a published backbone.
WIDE_SIZES = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "num_hidden_layers": 2}


def train_probe(backbone, data, output, **settings):
    return muap_fast.train(data=data, backbone=backbone, output=output, method="probe", precision="fp32", **settings)


@pytest.fixture(scope="module")
def wide_run(tiny_data, tmp_path_factory):
    """A probe on two towers. `tiny.write_towers` has no parameter for their sizes."""
    directory = tmp_path_factory.mktemp("wide")
    text_sizes = WIDE_SIZES | {"max_position_embeddings": tiny.TOWER_POSITIONS}
    tiny.write_random_siglip(directory / "backbone", tiny.WORDS, text_sizes, tiny.SIZES | WIDE_SIZES)
    return train_probe(directory / "backbone", tiny_data, directory / "run")


def get_model_size(directory):
    return sum(path.stat().st_size for path in directory.glob("model.onnx*"))


def test_reduced_precisions_are_smaller_and_close_to_predict(wide_run, tmp_path, monkeypatch):
    monkeypatch.setattr(validation_set, "MAX_SCORE_LOSS", 1)  # The score of random features is tested separately.
    expected = get_probabilities(muap_fast.load(wide_run, precision="fp32").predict(TEXTS, IMAGES, decoder="pillow"))
    errors, sizes = {}, {}
    for precision in ("fp32", "fp16", "int8"):
        main(["export", str(wide_run.folder), "--output", str(tmp_path / precision), "--precision", precision])
        predictor = script.Predictor(tmp_path / precision)
        assert predictor.settings["precision"] == precision
        actual = get_probabilities(predictor.predict(TEXTS, IMAGES))
        errors[precision] = np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))
        sizes[precision] = get_model_size(tmp_path / precision)
        # A sample's result does not depend on its batch, in which a tower may also have no input.
        unbatched_rows = [predictor.predict([text], [image])[0] for text, image in SAMPLES]
        np.testing.assert_allclose(get_probabilities(unbatched_rows), actual, atol=1e-5)
    assert errors["fp32"] < errors["fp16"] < 0.005 and errors["fp16"] < errors["int8"] < 0.05
    assert sizes["fp16"] < 0.53 * sizes["fp32"]
    assert sizes["int8"] < sizes["fp32"] / 3


def build_linear_graph(weight):
    """Returns a model of one linear layer, with the names and the nodes that the exporter would give it."""
    inputs = ir.val("inputs", ir.DataType.FLOAT, ["samples", "tokens", len(weight)])
    graph = ir.Graph([inputs], [], nodes=[], opset_imports={"": 20}, name="linear")
    tape = ir.tape.Tape(graph)
    product = tape.op("MatMul", [inputs, tape.initializer(ir.tensor(weight), "encoders.0.tower.layers.0.weight")])
    total = tape.op("Add", [product, tape.initializer(ir.tensor(np.ones(weight.shape[1], np.float32)), "bias")])
    graph.outputs.append(tape.op("Identity", [total], output=ir.val("outputs", ir.DataType.FLOAT)))
    return ir.Model(graph, ir_version=10)


def run_graph(onnx_model, **inputs):
    session = script.onnxruntime.InferenceSession(ir.to_proto(onnx_model).SerializeToString())
    return session.run(None, inputs)[0]


def test_outlier_channels_do_not_erase_the_other_channels():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((2, 200, 128), np.float32)
    weight = rng.standard_normal((128, 64), np.float32)
    inputs[..., 3] += 300  # a constant offset
    inputs[..., 70] *= 100  # a large channel that the layer barely reads
    weight[70] /= 100
    inputs[1, 5, 40] = 50  # an outlier that calibration does not see
    statistics = quantization.InputStatistics()
    statistics.add_inputs(torch.from_numpy(inputs[0]))
    onnx_model = build_linear_graph(weight)
    quantization.quantize_linear_layers([onnx_model.graph[0]], {"encoders.0.tower.layers.0.weight": statistics})

    expected = inputs[1] @ weight + 1
    scales = np.abs(inputs[1]).max(1, keepdims=True) / 127
    plain_error = np.abs(np.rint(inputs[1] / scales) * scales @ weight + 1 - expected).mean()
    error = np.abs(run_graph(onnx_model, inputs=inputs[1:])[0] - expected).mean()
    assert error < 0.03 * expected.std(0).mean() < plain_error / 10


def test_integer_product_never_saturates():
    """With each weight at 127, an x86 CPU without VNNI would clip the sum of each pair of products."""
    weight = np.random.default_rng(0).uniform(0.9, 1, (64, 32)).astype(np.float32)
    weight[:, 16:] *= -1
    integer_weight, scales = quantization.quantize_weight(weight)
    assert np.abs(integer_weight.astype(int).reshape(-1, 2, 32).sum(1)).max() * 255 < 2**15
    np.testing.assert_allclose(integer_weight * scales, weight, atol=scales.max() / 2 + 1e-6)

    inputs = ir.val("inputs", ir.DataType.UINT8, ["tokens", 64])
    graph = ir.Graph([inputs], [], nodes=[], opset_imports={"": 20}, name="product")
    tape = ir.tape.Tape(graph)
    operands = [inputs, tape.initializer(ir.tensor(integer_weight), "weight")]
    graph.outputs.append(tape.op("MatMulInteger", operands, output=ir.val("outputs", ir.DataType.INT32)))
    for token_count in (1, 7):  # One token has its own kernel.
        values = np.full((token_count, 64), 255, np.uint8)
        actual = run_graph(ir.Model(graph, ir_version=10), inputs=values)
        np.testing.assert_array_equal(actual, values.astype(int) @ integer_weight)


def read_validation_ids(run, val=None):
    return validation_set.load_validation_set(muap_fast.load(run), val).split.ids


def test_int8_is_refused_if_it_costs_half_a_point(tiny_siglip, tmp_path, monkeypatch, caplog):
    data = tiny.write_data(tmp_path / "data")
    for path in data.glob("*.csv"):  # Each text is one word, which determines the label.
        rows = [f"{row['id']},{tiny.WORDS['abc'.index(row['label'])]},{row['label']}" for row in tiny.read_csv(path)]
        path.write_text("\n".join(["id,text,label", *rows]))
    run = train_probe(tiny_siglip, data, tmp_path / "run")
    monkeypatch.setattr(logging.getLogger("muap_fast"), "propagate", True)
    directory = muap_fast.export(run, tmp_path / "out", precision="int8")
    assert "accuracy is 100.00 in int8 and 100.00 in fp32, over 12 predictions" in caplog.text
    previous_weights = (directory / "model.onnx.data").read_bytes()

    monkeypatch.setattr(quantization, "MAX_INTEGER", 0.4)  # Every weight rounds to zero.
    with pytest.raises(UnsupportedExportError, match=r"more than 0\.5 points: accuracy is 33\.33 in int8 and 100\.00"):
        muap_fast.export(run, directory, precision="int8")
    assert (directory / "model.onnx.data").read_bytes() == previous_weights


@pytest.mark.parametrize(("task", "labels"), [("multiclass", "ab"), ("multilabel", ("a|b", "b", "c|a"))])
def test_check_scores_each_case_of_binary_and_multilabel_tasks(
    tiny_siglip, tmp_path, task, labels, monkeypatch, caplog
):
    data = tiny.write_data(tmp_path / "data", lambda index: labels[index % len(labels)])
    run = train_probe(tiny_siglip, data, tmp_path / "run", task=task)
    predictor = muap_fast.load(run, precision="fp32", decoder="pillow")
    monkeypatch.setattr(logging.getLogger("muap_fast"), "propagate", True)
    validation_set.load_validation_set(predictor, None).require_same_score(predictor, predictor)
    metric, _, actual, _, _, _, expected, *rest = caplog.records[-1].getMessage().split()
    assert (metric, actual) == (run.metrics["headline"], expected)
    assert "over 36 predictions for 12 validation samples" in " ".join(rest)


def test_held_out_samples_are_found_until_the_data_changes(tiny_siglip, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 40})
    run = train_probe(tiny_siglip, data, tmp_path / "run")
    assert read_validation_ids(run) == [row["id"] for row in tiny.read_csv(run.folder / "val_predictions.csv")]
    header, _, *lines = (data / "train.csv").read_text().splitlines()
    (data / "train.csv").write_text("\n".join([header, *lines]))
    with pytest.raises(DataError, match=r"held out of has changed\. Pass --val"):
        read_validation_ids(run)


def test_val_replaces_the_samples_of_a_shared_adapter(wide_run, tiny_data, tmp_path, monkeypatch):
    run = shutil.copytree(wide_run.folder, tmp_path / "run")
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path / "cache"))  # as on another machine
    with pytest.raises(DataError, match="no file of them is recorded on this machine"):
        muap_fast.export(run, tmp_path / "out", precision="int8")
    assert not (tmp_path / "out").exists()
    assert read_validation_ids(run, tiny_data / "test.csv") == [f"test{index}" for index in range(15)]
    monkeypatch.setattr(validation_set, "MAX_SAMPLE_COUNT", 3)
    assert read_validation_ids(run, tiny_data / "test.csv") == ["test0", "test5", "test10"]
    with pytest.raises(DataError, match="no validation sample has its image"):
        read_validation_ids(
            run, [{"text": word, "label": label} for word, label in zip(tiny.WORDS, "abc", strict=False)]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "one of fp32, fp16, int8"),
        ({"precision": "int8", "format": "peft"}, "one of fp32 for peft"),
        ({"val": "val.csv"}, "val is for the precision int8"),
    ],
)
def test_invalid_precision_settings_are_rejected(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        muap_fast.export("missing", tmp_path / "out", **options)


def test_model_of_transformers_exports_only_in_fp32(tiny_encoders, tmp_path):
    pair = tiny_encoders["sentence"], tiny_encoders["resnet"]
    run = write_random_adapter(tmp_path / "run", pair, method="probe", max_text_len=16, first_prompt_layer=-1)
    with pytest.raises(UnsupportedExportError, match="the image encoder in fp16"):
        muap_fast.export(run, tmp_path / "out", precision="fp16")


@pytest.mark.parametrize(("modality", "other_encoder"), [("text", b"encoders.1."), ("image", b"encoders.0.")])
def test_tower_of_an_untrained_modality_is_omitted(tiny_siglip, tmp_path, modality, other_encoder):
    run = write_random_adapter(tmp_path / "run", tiny_siglip, max_text_len=tiny.TOWER_POSITIONS, first_prompt_layer=-2)
    metadata = json.loads((run / "adapter.json").read_text())
    (run / "adapter.json").write_text(json.dumps(metadata | {"modalities": [modality]}))
    directory = muap_fast.export(run, tmp_path / "out")
    # Only the constant that replaces its output remains.
    assert other_encoder not in (directory / "model.onnx").read_bytes().replace(other_encoder + b"missing_output", b"")
    assert get_model_size(directory) < 0.75 * (tiny_siglip / "model.safetensors").stat().st_size
    texts, images = ["one two", "three"], [tiny.make_image(np.random.default_rng(seed)) for seed in range(2)]
    expected = muap_fast.load(run, precision="fp32").predict(texts, images, decoder="pillow")
    assert_same_predictions(script.Predictor(directory).predict(texts, images), expected)
