"""The manual's per-sample method, against a padded reference model."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import muap_fast
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.errors import MethodError
from muap_fast.model.methods import PromptMethod, Prompts
from tests.support import tiny
from tests.support.conditional_method import CONDITIONAL_SETTINGS, ConditionalPrompts, define_conditional_method
from tests.support.parity import MIXED_INPUTS, assert_parity, build_model
from tests.support.reference_vilt import ReferenceVilt
from tests.support.training_reference import make_reference_settings, train_reference_model


@pytest.fixture
def settings(tiny_settings, tmp_path):
    return make_reference_settings(tiny_settings, tmp_path)


@pytest.fixture
def conditional(isolated_registries, monkeypatch):
    return define_conditional_method(monkeypatch)


class ReferenceConditional(ConditionalPrompts, ReferenceVilt):
    pass


class ReferenceAttentionConditional(ReferenceConditional):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.level = "attention"


@pytest.mark.parametrize("level", ["input", "attention"])
@pytest.mark.parametrize(
    ("kernels", "first", "max_graph_tokens"), [("torch", 0, 0), ("torch", 2, 1000), ("triton", 1, 1000)]
)
def test_logits_and_gradients_match(tiny_backbone, device, conditional, level, kernels, first, max_graph_tokens):
    conditional.level = level
    model = build_model(
        tiny_backbone, kernels=kernels, dropout=0.1, prompt_length=4, first_prompt_layer=first, **CONDITIONAL_SETTINGS
    )
    reference_class = ReferenceConditional if level == "input" else ReferenceAttentionConditional
    assert_parity(tiny_backbone, model, MIXED_INPUTS, reference_class, max_graph_tokens=max_graph_tokens)


def test_ten_steps_in_micro_batches_match(settings, conditional):
    settings |= CONDITIONAL_SETTINGS | {"lr": 1e-3, "row_budget": 60}
    initial_adapter = load_adapter(str(muap_fast.train(**settings, max_steps=0).folder))
    run = muap_fast.train(**settings, max_steps=10, resume=True)
    expected, losses = train_reference_model(settings, initial_adapter, steps=10, reference_class=ReferenceConditional)
    log = tiny.read_log(run.folder)
    assert [line["loss"] for line in log] == pytest.approx(losses, rel=1e-4) and log[0]["method_loss"] > 0.001
    for name, tensor in load_file(run.folder / "adapter.safetensors").items():
        torch.testing.assert_close(tensor.double(), expected[name].detach(), atol=1e-5, rtol=0)


def test_prediction_does_not_depend_on_the_batch(tiny_settings, tiny_data, conditional):
    predictor = muap_fast.load(muap_fast.train(**tiny_settings, **CONDITIONAL_SETTINGS, max_steps=2))
    texts, images = ["one two", None, "three " * 9], [None, tiny_data / "test0.png", tiny_data / "test1.png"]
    batched = [row["p_a"] for row in predictor.predict(texts, images)]
    individual = [predictor.predict([text], [image])[0]["p_a"] for text, image in zip(texts, images, strict=True)]
    assert batched == pytest.approx(individual, abs=1e-6) and len(set(batched)) == 3


def test_case_losses_are_weighted_by_case_frequency(tiny_settings, isolated_registries):
    class Constant(PromptMethod, name="constant"):
        def __init__(self, options, width):
            super().__init__(options, width)
            self.losses = nn.Parameter(torch.tensor([1.0, 10.0, 100.0]))

        def forward(self, run):
            return super().forward(run)._replace(loss=self.losses * 1)

    run = muap_fast.train(**tiny_settings | {"batch_size": 29}, method="constant", max_steps=2)
    first, second = tiny.read_log(run.folder)
    assert first["method_loss"] == pytest.approx((12 + 9 * 10 + 8 * 100) / 29)
    assert first["loss"] == pytest.approx(first["task_loss"] + first["method_loss"])
    assert second["method_loss"] < first["method_loss"] - 0.009


@pytest.mark.parametrize(
    ("per_sample", "message"),
    [
        (lambda prompts: prompts, r"return Prompts\(table\)"),
        (lambda prompts: Prompts(prompts[:1]), r"shape \[1, 2, 3, 48\] instead of \[8, 2, 3, 48\]"),
        (lambda prompts: Prompts(prompts, loss=prompts.sum()), r"loss of shape \[\].*one for each sample"),
        (lambda prompts: Prompts(prompts, prompts.sum((1, 2, 3))), "return it as the loss"),
    ],
)
def test_invalid_result_names_the_method(tiny_settings, isolated_registries, per_sample, message):
    type("Mine", (PromptMethod,), {"per_sample": lambda self, prompts, samples: per_sample(prompts)}, name="mine")
    with pytest.raises(MethodError, match=f"the method Mine .*{message}"):
        muap_fast.train(**tiny_settings, method="mine")


def test_prompts_without_trainable_inputs_are_accepted(tiny_settings, isolated_registries):
    class Copied(PromptMethod, name="copied"):
        def per_sample(self, prompts, samples):
            return Prompts(samples.text.mean()[:, None, None].expand_as(prompts))

    assert muap_fast.train(**tiny_settings, method="copied", max_steps=2).metrics["steps"] == 2


def test_batch_norm_is_refused(tiny_settings, conditional):
    class Normalized(conditional, name="normed"):
        def __init__(self, options, width):
            super().__init__(options, width)
            self.norm = nn.BatchNorm1d(width)

        def per_sample(self, prompts, samples):
            return Prompts(prompts + self.norm(samples.text.mean())[:, None, None])

    with pytest.raises(MethodError, match="changes a buffer in per_sample"):
        muap_fast.train(**tiny_settings, method="normed")
