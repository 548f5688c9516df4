"""MoRA and DCP on a post-norm text encoder with mean pooling and a DINOv2, which differ in width and depth."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn

from bench.baselines.mora_and_dcp import MISSING_CASES, BaselineDcp, MoraLinear
from tests.support.parity import ParityInputs, assert_parity, build_model
from tests.support.reference_adapters import WHITE_IMAGE
from tests.support.reference_encoders import ReferencePair, list_modules
from tests.support.reference_vilt import IMAGE_MISSING, TEXT_MISSING

INPUTS = ParityInputs.from_random([1, 30, 2, 3], [0, 0, 1, 2])


class ReferencePairWithLinear(ReferencePair):
    """Its head is one Linear on both outputs, so it ignores the statistics that `ReferencePair` reads."""

    def __init__(self, backbone, options, tensors, dtype):
        statistics = dict.fromkeys(("feature_mean", "feature_scale"), torch.zeros(()))
        super().__init__(backbone, options, tensors | statistics, dtype)
        self.towers = {"text": self.text, "image": self.image}

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        features = torch.stack([torch.cat(self.encode_sample(*row)) for row in zip(texts, images, cases, strict=True)])
        return features @ self.tensors["classifier.weight"].T + self.tensors["classifier.bias"]


class ReferenceMora(ReferencePairWithLinear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        for name, tower in self.towers.items():
            for index, (block, linears) in enumerate(zip(tower.blocks[-2:], tower.linears[-2:], strict=True)):
                paths = {linear: path for path, linear in list_modules(block, nn.Linear).items()}
                for projection_index, linear in enumerate([linears["query"], linears["value"]]):
                    block.set_submodule(paths[linear], MoraLinear(self, linear, name, index, projection_index))

    def encode_sample(self, text, image, case):
        text_features = self.encode_text("" if case == TEXT_MISSING else text)
        return text_features, self.encode_image(WHITE_IMAGE if case == IMAGE_MISSING else image)


class ReferenceDcp(ReferencePairWithLinear):
    """It has the prompts of `BaselineDcp`, and hooks put them after the input tokens."""

    apply_linear = BaselineDcp.apply_linear
    _apply_bottleneck = BaselineDcp._apply_bottleneck

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.entry_modules = {"image": list(self.image.blocks)}
        # A post-norm layer starts at the norm that precedes it.
        text_norms = [*list_modules(self.text.model, nn.LayerNorm).values()][::2]
        self.entry_modules["text"] = text_norms[:-1]
        for name, norm in (("text", text_norms[-1]), ("image", self.image.model.layernorm)):
            del norm.weight, norm.bias
            norm.weight, norm.bias = (self.tensors[f"readouts.{name}.norm_{part}"] for part in ("weight", "bias"))

    def insert_prompts(self, name, case, layer_index, _module, arguments):
        *correlated, common = BaselineDcp.compute_case_prompts(self)[name][case, :, None]
        states, length = arguments[0], self.options.prompt_length
        if layer_index:
            parts = [states[:, : -3 * length], correlated[layer_index], states[:, -2 * length :]]
        else:
            dynamic = BaselineDcp.compute_dynamic_prompts(self, name, states, None, torch.tensor([case]))
            parts = [states, correlated[0], common, dynamic]
        return torch.cat(parts, 1), *arguments[1:]

    def encode_sample(self, text, image, case):
        with ExitStack() as hooks:
            for name, modules in self.entry_modules.items():
                for index, module in enumerate(modules[: self.options.prompt_layers]):
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self.insert_prompts, name, case, index))
                    )
            outputs = self.encode_text(text), self.encode_image(image)
        return [output * (case != missing) for output, missing in zip(outputs, MISSING_CASES.values(), strict=True)]


@pytest.mark.parametrize(
    ("settings", "reference_class"),
    [
        (
            {"method": "mora", "mora_rank": 2, "mora_alpha": 0.01, "mora_targets": "query,value", "mora_dropout": 0.0},
            ReferenceMora,
        ),
        ({"method": "dcp", "prompt_layers": 3}, ReferenceDcp),
    ],
    ids=["mora", "dcp"],
)
def test_method_matches_transformers(tiny_encoders, settings, reference_class):
    pair = tiny_encoders["sentence"], tiny_encoders["dinov2"]
    assert_parity(pair, build_model(pair, max_text_len=16, **settings), INPUTS, reference_class)
