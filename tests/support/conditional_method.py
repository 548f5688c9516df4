"""The manual's per-sample method, and its reference."""

import sys
from types import ModuleType

import torch
import torch.nn.functional as F

from tests.support import docs
from tests.support.reference_vilt import IMAGE_MISSING, TEXT_MISSING

CONDITIONAL_SETTINGS = {"method": "conditional", "bottleneck": 5, "shift_penalty": 0.7}


def define_conditional_method(monkeypatch):
    """Returns the method's class. The caller must isolate the registries."""
    module = ModuleType("conditional")
    monkeypatch.setitem(sys.modules, "conditional", module)
    exec(docs.read_python_example("extending.md", "class Conditional"), vars(module))
    return module.Conditional


class ConditionalPrompts:
    """A mixin for a `ReferenceModel`."""

    def compute_prompts(self, text, image, mask, cases):
        def compute_means(tokens, token_mask, missing_case):
            rows = zip(tokens, token_mask, cases, strict=True)
            return torch.stack([sample[is_real].mean(0) * (case != missing_case) for sample, is_real, case in rows])

        def apply_linear(name, inputs):
            return F.linear(inputs, self.tensors[f"prompts.{name}.weight"], self.tensors[f"prompts.{name}.bias"])

        text_mask, image_mask = mask.split([text.shape[1], image.shape[1]], 1)
        means = [compute_means(text, text_mask, TEXT_MISSING), compute_means(image, image_mask, IMAGE_MISSING)]
        shift = apply_linear("up", apply_linear("down", torch.cat(means, 1)).relu())
        self.method_loss = self.options.shift_penalty * shift.square().mean()
        return self.tensors["prompts.table"][list(map(int, cases))] + shift[:, None, None]
