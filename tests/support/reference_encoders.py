"""A pair of encoders, one sample at a time through the `forward` of transformers' models. Hooks add the prompts."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import nn
from transformers import AttentionInterface, AutoImageProcessor, AutoModel

from muap_fast.backbones.pretrained import silence_transformers
from tests.support.reference_lora import ReferenceLoraLinear
from tests.support.reference_vilt import IMAGE_MISSING, TEXT_MISSING, ReferenceModel, apply_dropout

PROJECTION_NAMES = ("query", "key", "value", "output", "up", "down")
ADAPTABLE_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "vit", "dinov2")


def attend_with_stored_prefix(module, query, key, value, attention_mask, **_):
    """Attends to `module.prefix` [keys + values, hidden_size] too. No sample is padded, so there is no mask."""
    if getattr(module, "prefix", None) is not None:
        prefix_keys, prefix_values = module.prefix.unflatten(1, (query.shape[1], -1)).transpose(0, 1)[None].chunk(2, 2)
        key, value = torch.cat([prefix_keys, key], 2), torch.cat([prefix_values, value], 2)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2), None


AttentionInterface.register("stored_prefix", attend_with_stored_prefix)


def list_modules(parent, module_type):
    return {name: module for name, module in parent.named_modules() if isinstance(module, module_type)}


class ReferenceTower:
    """The modality `name` of a pair. `tensors` are the adapter's, of which it takes its LoRA factors."""

    def __init__(self, directory, name, options, tensors, dtype):
        with silence_transformers():
            self.model = AutoModel.from_pretrained(directory, dtype=dtype).requires_grad_(False)
        self.options = options
        self.site_offset = 1024 * (name == "image")
        self.is_post_norm = name == "text"
        self.blocks = []
        self.prompt_width = 0
        if self.model.config.model_type in ADAPTABLE_TYPES:
            self.model.set_attn_implementation("stored_prefix")
            (self.blocks,) = list_modules(self.model, nn.ModuleList).values()
            self.prompt_width = self.model.config.hidden_size
        self.linears = []
        self.lora_layers = set()
        for index, block in enumerate(self.blocks):
            paths = dict(zip(PROJECTION_NAMES, list_modules(block, nn.Linear), strict=True))
            for projection, path in paths.items():
                if (prefix := f"lora.{name}.{index}.{projection}") + ".a" in tensors:
                    factors = tensors[f"{prefix}.a"], tensors[f"{prefix}.b"], options.lora_alpha / options.lora_rank
                    block.set_submodule(path, ReferenceLoraLinear(block.get_submodule(path), *factors))
                    self.lora_layers.add(index)
            self.linears.append({projection: block.get_submodule(path) for projection, path in paths.items()})

    def add_prompt(self, hooks, index, prompt):
        if getattr(self.options, "level", "input") == "attention":
            query = self.linears[index]["query"]
            (attention,) = (module for module in self.blocks[index].modules() if query in module.children())
            attention.prefix = prompt
            return
        if self.is_post_norm:  # A prompt token passes through the norm that the other tokens have just left.
            *_, norm = list_modules(self.blocks[index - 1] if index else self.model.embeddings, nn.LayerNorm).values()
            prompt = norm(prompt)

        def append_prompt(_, arguments):
            return torch.cat([arguments[0], prompt[None]], 1), *arguments[1:]

        hooks.enter_context(self.blocks[index].register_forward_pre_hook(append_prompt))

    def add_dropout(self, hooks, first_layer, rate, key):
        def drop(site, values):
            return apply_dropout(values, self.site_offset + site, rate, key, torch.arange(values.shape[1]))

        for index, linears in enumerate(self.linears[first_layer:]):
            drop_attention, drop_activations, drop_mlp = (partial(drop, 3 * index + site) for site in (1, 2, 3))
            hooks.enter_context(linears["output"].register_forward_hook(lambda *call, f=drop_attention: f(call[2])))
            hooks.enter_context(linears["down"].register_forward_pre_hook(lambda _, x, f=drop_activations: f(*x)))
            hooks.enter_context(linears["down"].register_forward_hook(lambda *call, f=drop_mlp: f(call[2])))

    def run_model(self, inputs, prompts=None, dropout=0.0, dropout_key=None):
        """`prompts` is [layers, length, prompt_width]."""
        if not self.blocks:
            return (self.model.encoder if self.model.config.is_encoder_decoder else self.model)(inputs)
        first_layer = self.options.first_prompt_layer % len(self.blocks)
        with ExitStack() as hooks:
            for index, prompt in enumerate(() if prompts is None else prompts):
                self.add_prompt(hooks, first_layer + index, prompt)
            first_layers = self.lora_layers | (set() if prompts is None and self.lora_layers else {first_layer})
            self.add_dropout(hooks, min(first_layers), dropout, dropout_key)
            return self.model(inputs)


class ReferencePair(ReferenceModel):
    """`backbone` has the text encoder and the image encoder. The text's pooling must be its first token or its mean."""

    def __init__(self, backbone, options, tensors, dtype=torch.float64):
        text_name, image_name = backbone
        super().__init__(text_name, options, tensors, dtype)
        self.statistics = [self.tensors.pop(name).detach() for name in ("feature_mean", "feature_scale")]
        self.text = ReferenceTower(text_name, "text", options, self.tensors, dtype)
        self.image = ReferenceTower(image_name, "image", options, self.tensors, dtype)
        self.processor = AutoImageProcessor.from_pretrained(image_name, backend="pil")
        directory = Path(
            text_name if Path(text_name).is_dir() else snapshot_download(text_name, allow_patterns="*.json")
        )
        self.normalizes = self.reads_first_token = False
        if (directory / "modules.json").is_file():
            self.normalizes = "Normalize" in (directory / "modules.json").read_text()
            pooling = json.loads((directory / "1_Pooling" / "config.json").read_text())
            self.reads_first_token = pooling.get("pooling_mode_cls_token", False)

    def encode_text(self, text, *arguments):
        ids = self.tokenizer(text, truncation=True, max_length=self.options.max_text_len, return_tensors="pt").input_ids
        states = self.text.run_model(ids, *arguments).last_hidden_state[0, : ids.shape[1]]
        pooled = states[0] if self.reads_first_token else states.mean(0)
        return pooled / pooled.norm() if self.normalizes else pooled

    def encode_image(self, image, *arguments):
        pixels = self.processor(image, return_tensors="pt").pixel_values.to(self.dtype)
        output = self.image.run_model(pixels, *arguments)
        return output.last_hidden_state[0, 0] if self.image.blocks else output.pooler_output.flatten()

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        rows = []
        for index, (text, image, case) in enumerate(zip(texts, images, cases, strict=True)):
            prompts = [None, None]
            if self.has_prompts:
                prompts = self.compute_case_prompt(case).split([self.text.prompt_width, self.image.prompt_width], 2)
            outputs = [
                self.encode_text(text, prompts[0], dropout, dropout_keys[[index]]),
                self.encode_image(image, prompts[1], dropout, dropout_keys[[index]]),
            ]
            blocks = zip(outputs, *self.statistics, (TEXT_MISSING, IMAGE_MISSING), strict=True)
            standardized = [
                (output / output.norm() - mean[: len(output)]) / scale * (case != missing_case)
                for output, mean, scale, missing_case in blocks
            ]
            rows.append(torch.cat(standardized))
        return F.linear(torch.stack(rows), self.tensors["classifier.weight"], self.tensors["classifier.bias"])
