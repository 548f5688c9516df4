"""LoRA on the reference models, with unmerged factors: through peft's modules, or in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.reference_dual_encoder import ReferenceDualEncoder
from tests.support.reference_vilt import ReferenceVilt

LAYER_PATHS = {"joint": "encoder.layer", "text": "text_model.encoder.layers", "image": "vision_model.encoder.layers"}
VILT_PROJECTION_PATHS = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "output": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
CLIP_PROJECTION_PATHS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.out_proj",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def find_factor_prefixes(tensors):
    """Maps the name of each adapted module in transformers' model to the common prefix of its factors in `tensors`."""
    prefixes = {}
    for name in tensors:
        if name.startswith("lora.") and name.endswith(".a"):
            _, tower, layer, projection, _ = name.split(".")
            projection_paths = VILT_PROJECTION_PATHS if tower == "joint" else CLIP_PROJECTION_PATHS
            prefixes[f"{LAYER_PATHS[tower]}.{layer}.{projection_paths[projection]}"] = name.removesuffix(".a")
    return prefixes


class ReferenceLoraLinear(nn.Module):
    def __init__(self, linear, a, b, scale):
        super().__init__()
        self.linear = linear
        self.a = a
        self.b = b
        self.scale = scale

    def forward(self, inputs):
        return self.linear(inputs) + self.scale * F.linear(F.linear(inputs, self.a), self.b)


def inject_reference_lora(model, options, tensors):
    for module_name, prefix in find_factor_prefixes(tensors).items():
        a, b = tensors[f"{prefix}.a"], tensors[f"{prefix}.b"]
        scale = options.lora_alpha / options.lora_rank
        model.set_submodule(module_name, ReferenceLoraLinear(model.get_submodule(module_name), a, b, scale))


def inject_peft_lora(model, options, tensors):
    """Replaces the factors in `tensors` with the parameters of peft's modules, which get their values."""
    peft = pytest.importorskip("peft")
    prefixes = find_factor_prefixes(tensors)
    config = peft.LoraConfig(r=options.lora_rank, lora_alpha=options.lora_alpha, target_modules=list(prefixes))
    peft.inject_adapter_in_model(config, model)
    for module_name, prefix in prefixes.items():
        module = model.get_submodule(module_name)
        for name, linear in ((f"{prefix}.a", module.lora_A["default"]), (f"{prefix}.b", module.lora_B["default"])):
            assert linear.weight.dtype == tensors[name].dtype
            linear.weight.detach().copy_(tensors[name].detach())
            tensors[name] = linear.weight


def make_lora_reference(family, inject_lora=inject_peft_lora):
    """Returns a subclass of the reference model of `family`, which is "vilt", "siglip" or "clip"."""

    class ReferenceLora(ReferenceVilt if family == "vilt" else ReferenceDualEncoder):
        def __init__(self, backbone, options, tensors, dtype=torch.float64):
            super().__init__(backbone, options, tensors, dtype)
            inject_lora(self.model, options, self.tensors)

        def split_layers(self, tower):
            """On a dual encoder, dropout starts at the lowest layer that has factors or prompts."""
            layers = list(tower.encoder.layers)
            first_layer = max(0, len(layers) - self.options.lora_layer_count)
            if self.has_prompts:
                first_layer = min(first_layer, self.options.first_prompt_layer % len(layers))
            return layers[:first_layer], layers[first_layer:]

    return ReferenceLora
