import random
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import muap_fast
from muap_fast.errors import ArtifactError, ConfigError, MethodError
from muap_fast.model.methods import PromptMethod, Prompts
from tests.support import docs, tiny


def test_documented_method_trains_and_predicts(tiny_settings, tmp_path, monkeypatch):
    script = tmp_path / "offsets.py"
    script.write_text(docs.read_python_example("extending.md", "class Offsets"))
    with monkeypatch.context() as patch:
        patch.setattr(PromptMethod, "registry", dict(PromptMethod.registry))
        patch.setattr("sys.argv", [str(script), "train", "--method", "offsets", *tiny.to_flags(tiny_settings)])
        runpy.run_path(str(script), run_name="__main__")
        (row,) = muap_fast.load(tiny_settings["output"]).predict(texts=["two"])
    assert row["p_a"] + row["p_b"] + row["p_c"] == pytest.approx(1)
    assert load_file(tiny_settings["output"] / "adapter.safetensors")["prompts.offset"].abs().amax((1, 2, 3)).min() > 0
    with pytest.raises(ConfigError, match="import a custom method"):
        muap_fast.load(tiny_settings["output"])


@pytest.fixture
def method(monkeypatch):
    """Registers `mine`, with the `forward` that the test passes."""
    monkeypatch.setattr(PromptMethod, "registry", dict(PromptMethod.registry))

    def define_method(forward, **members):
        def initialize(self, options, width):
            PromptMethod.__init__(self, options, width)
            self.table = nn.Parameter(0.02 * torch.randn(3, 2, 4, width))
            self.dropout, self.norm = nn.Dropout(0.5), nn.BatchNorm2d(2)

        type(
            "Mine",
            (PromptMethod,),
            {"__init__": initialize, "forward": lambda self, run: forward(self), **members},
            name="mine",
        )

    return define_method


def test_dropout_and_running_statistics_apply_only_in_steps_and_are_reproducible(
    method, tiny_settings, tiny_data, tmp_path
):
    masks = []

    def forward(self):
        mask = self.dropout(torch.ones_like(self.table))
        masks.append(mask)
        noise = 0.01 * (random.random() + np.random.rand()) * self.training
        return Prompts(self.norm(self.table * mask) + noise)

    def train_adapter(name, **changes):
        torch.rand(1), random.random(), np.random.rand()
        before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        run = muap_fast.train(**tiny_settings | {"method": "mine", "output": tmp_path / name} | changes)
        assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]) == before
        return run, (run.folder / "adapter.safetensors").read_bytes()

    def collect_distinct_masks():
        return {mask.cpu().numpy().tobytes() for mask in masks if not mask.all()}

    method(forward)
    run, uninterrupted = train_adapter("unbroken")
    first_masks = collect_distinct_masks()
    assert len(first_masks) == run.metrics["steps"] and masks[-1].all()
    train_adapter("resumed", max_steps=5)
    assert train_adapter("resumed", resume=True)[1] == uninterrupted

    masks.clear()
    (scores,) = muap_fast.evaluate(run, data=tiny_data, resamples=0)["results"]
    assert masks and not collect_distinct_masks()
    assert scores["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-5)
    train_adapter("another seed", seed=1, max_steps=2)
    assert len(collect_distinct_masks() - first_masks) == 2


def test_adapter_without_any_buffers_loads(method, tiny_settings):
    method(lambda self: Prompts(self.table * self.norm.running_var[0]))
    run = muap_fast.train(**tiny_settings, method="mine", max_steps=1)
    expected, path = muap_fast.load(run).predict(["two"]), run.folder / "adapter.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if "running_mean" not in name}
    save_file(tensors, path)
    with pytest.raises(ArtifactError, match="running_mean is absent"):
        muap_fast.load(run)
    del tensors["prompts.norm.running_var"]
    save_file(tensors, path)
    assert muap_fast.load(run).predict(["two"]) == expected


def test_divergence_is_weighted_without_alternating_prompts(method, tiny_settings, tmp_path):
    method(lambda self: Prompts(self.table, self.table.square().sum((1, 2, 3))))
    logs = [
        tiny.read_log(muap_fast.train(**tiny_settings | {"output": tmp_path / name}, method="mine", **weights).folder)
        for name, weights in {"usual": {}, "none": {"kl_text": 0, "kl_image": 0}}.items()
    ]
    for log, weight in zip(logs, (0.35, 0), strict=True):
        assert [line["loss"] for line in log] == pytest.approx(
            [line["task_loss"] + weight * line["kl"] for line in log]
        )
    assert logs[0][-1]["kl"] < logs[1][-1]["kl"] / 2


@pytest.mark.parametrize(
    ("forward", "members", "message"),
    [
        (lambda self: self.table, {}, r"return Prompts\(table\)"),
        (lambda self: Prompts([self.table]), {}, "list as its table"),
        (lambda self: Prompts(self.table[0]), {}, r"shape \[2, 4, 48\], which must be \[3 cases, layers, tokens, 48\]"),
        (lambda self: Prompts(self.table[:1]), {}, r"shape \[1, 2, 4, 48\]"),
        (lambda self: Prompts(self.table[..., :5]), {}, r"shape \[3, 2, 4, 5\]"),
        (lambda self: Prompts(self.table[:, :, :0]), {}, r"shape \[3, 2, 0, 48\]"),
        (lambda self: Prompts(self.table[:, :, : 2 + self.training]), {}, "must stay the same"),
        (lambda self: Prompts(self.table[:, :, :3]), {"level": "attention"}, "length must be even"),
        (lambda self: Prompts(self.table.double()), {}, "torch.float64, which must be torch.float32"),
        (lambda self: Prompts(self.table.to("meta")), {}, "table on meta"),
        (lambda self: Prompts(self.table, self.table.sum()), {}, r"divergence of shape \[\]"),
        (None, {"level": "inputs"}, "level 'inputs'"),
        (None, {"alternating": lambda self: {"words": self.table}}, "'words' in alternating"),
    ],
)
def test_invalid_method_error_names_the_method_and_the_problem(method, tiny_settings, forward, members, message):
    method(forward, **members)
    with pytest.raises(MethodError, match=f"the method Mine .*{message}"):
        muap_fast.train(**tiny_settings, method="mine")


def test_a_buffer_that_starts_infinite_is_stored_and_loaded(tiny_settings, isolated_registries):
    class Peak(PromptMethod, name="peak"):
        def __init__(self, options, width):
            super().__init__(options, width)
            self.peak = nn.Buffer(torch.tensor(-torch.inf))

        def forward(self, run):
            self.peak.clamp_(min=1.0 if self.training else -torch.inf)
            return super().forward(run)

    run = muap_fast.train(**tiny_settings, method="peak", max_steps=2)
    assert muap_fast.load(run).model.trainables.method.peak == 1
