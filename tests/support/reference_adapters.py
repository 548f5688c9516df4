"""The reference for MoRA and DCP: the plain models that the benchmarks time, under the engine's dropout masks."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from bench.baselines.mora_and_dcp import BASELINE_ADAPTERS, MISSING_CASES, PROJECTION_MODULES, MoraLinear
from tests.support.reference_dual_encoder import apply_dual_encoder_head
from tests.support.reference_vilt import IMAGE_MISSING, TEXT_MISSING, ReferenceModel, apply_dropout

PLACEHOLDER_DROPOUT_KEY = 0  # the default of `Packer.pack_batch`
WHITE_IMAGE = Image.new("RGB", (9, 9), "white")


def _install_dropout(tower, first_layer, rate, drop):
    """Applies `drop(values, site, rate)` at the sites of --backbone-dropout, from the layer `first_layer` on."""

    def drop_output(site, _module, _arguments, output):
        return (drop(output[0], site, rate), *output[1:]) if isinstance(output, tuple) else drop(output, site, rate)

    blocks = [(layer.self_attn, layer.mlp) for layer in tower.encoder.layers[first_layer:]]
    if hasattr(tower, "post_layernorm") and hasattr(tower, "head"):
        blocks.append((tower.head.attention, tower.head.mlp))
    for index, (attention, mlp) in enumerate(blocks):
        for site, module in enumerate([attention, mlp.activation_fn, mlp], start=3 * index + 1):
            module.register_forward_hook(partial(drop_output, site))


def _install_mora_dropout(tower, first_layer, rate, drop):
    for index, layer in enumerate(tower.encoder.layers[first_layer:]):
        for site, module_name in enumerate(PROJECTION_MODULES.values(), start=512 + 3 * index):
            if isinstance(linear := layer.self_attn.get_submodule(module_name), MoraLinear):
                del linear.dropout
                linear.dropout = partial(drop, site=site, rate=rate)


class ReferenceAdapter(ReferenceModel):
    """Both towers run for every sample. With a dropout rate above 0, `compute_logits` can be called only once."""

    def __init__(self, backbone, options, tensors, dtype=torch.float64):
        super().__init__(backbone, options, tensors, dtype)
        model = AutoModel.from_pretrained(backbone, attn_implementation="eager").to(dtype).requires_grad_(False)
        self.processor = AutoImageProcessor.from_pretrained(backbone, backend="pil")
        if options.start_from_probe:
            self.statistics = [self.tensors.pop(name).detach() for name in ("feature_mean", "feature_scale")]
        self.adapter = BASELINE_ADAPTERS[options.method](model, options, self.tensors).eval()
        self.tensors = self.adapter.tensors

    def preprocess_inputs(self, texts, images, cases):
        texts = ["" if case == TEXT_MISSING else text for text, case in zip(texts, cases, strict=True)]
        images = [WHITE_IMAGE if case == IMAGE_MISSING else image for image, case in zip(images, cases, strict=True)]
        padding = {"padding": "max_length", "truncation": True, "max_length": self.options.max_text_len}
        ids = self.tokenizer(texts, return_tensors="pt", **padding).input_ids
        return {"text": ids, "image": self.processor(images, return_tensors="pt").pixel_values.to(self.dtype)}

    def install_dropout(self, tower_name, input_length, backbone_rate, sample_keys):
        tower = self.adapter.towers[tower_name]
        is_causal = self.adapter.is_clip and tower_name == "text"

        def drop(values, site, rate):
            positions = torch.arange(values.shape[1])
            if not is_causal:  # The engine then puts the prompts after the input tokens.
                positions = positions.roll(values.shape[1] - input_length)
            site += 1024 * (tower_name == "image")
            return apply_dropout(values, site, rate, sample_keys, positions).to(values.dtype)

        first_layer = self.adapter.count_frozen_layers(tower_name)
        _install_dropout(tower, first_layer, backbone_rate, drop)
        _install_mora_dropout(tower, first_layer, getattr(self.options, "mora_dropout", 0), drop)

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        """Without `dropout_keys`, the model is in eval mode."""
        adapter = self.adapter
        case_prompts = adapter.compute_case_prompts()
        features = []
        for name, inputs in self.preprocess_inputs(texts, images, cases).items():
            lengths = None
            if adapter.is_clip and name == "text":
                lengths = (inputs == self.tokenizer.eos_token_id).int().argmax(1) + 1
            hidden_states = adapter.run_frozen_layers(name, inputs)
            if dropout_keys is not None:
                keys = np.where(np.equal(cases, MISSING_CASES[name]), PLACEHOLDER_DROPOUT_KEY, dropout_keys)
                self.install_dropout(name, hidden_states.shape[1], dropout, keys)
            features.append(
                adapter.encode_tokens(name, hidden_states, lengths, torch.tensor(cases).long(), case_prompts[name])
            )
        if self.options.start_from_probe:
            outputs = [output + ~output.any(1, keepdim=True) for output in features]  # Zeros can't be normalized.
            return apply_dual_encoder_head(self.tensors, self.statistics, outputs, torch.tensor(cases))
        return adapter.classify_features(features)
