"""Prompts on SigLIP or CLIP, as a padded batch through transformers' modules. Both towers run for every sample."""

from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from tests.support.reference_vilt import (
    IMAGE_MISSING,
    TEXT_MISSING,
    ReferenceModel,
    apply_dropout,
    attend_with_prefix,
    make_attention_bias,
)


def run_attention(attention, inputs, prefix, causal):
    is_visible = torch.ones(inputs.shape[1], inputs.shape[1], dtype=torch.bool)
    if causal:
        is_visible = is_visible.tril()
    if prefix is None:
        return attention(inputs, make_attention_bias(is_visible, inputs.dtype))[0]
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    return attention.out_proj(attend_with_prefix(projections, attention.num_heads, inputs, prefix, is_visible))


def apply_dual_encoder_head(tensors, statistics, outputs, cases):
    """`statistics` has the head's `feature_mean` and `feature_scale`, and `outputs` the two towers' outputs."""
    text, image = (
        (output / output.norm(dim=1, keepdim=True) - mean) / scale * (cases != missing_case)[:, None]
        for output, mean, scale, missing_case in zip(outputs, *statistics, (TEXT_MISSING, IMAGE_MISSING), strict=True)
    )
    return F.linear(torch.cat([text + image, text, image], 1), tensors["classifier.weight"], tensors["classifier.bias"])


class ReferenceDualEncoder(ReferenceModel):
    def __init__(self, backbone, options, tensors, dtype=torch.float64):
        super().__init__(backbone, options, tensors, dtype)
        self.model = AutoModel.from_pretrained(backbone, attn_implementation="eager").to(dtype).requires_grad_(False)
        self.processor = AutoImageProcessor.from_pretrained(backbone, backend="pil")
        self.statistics = [self.tensors.pop(name).detach() for name in ("feature_mean", "feature_scale")]
        self.is_clip = self.model.config.model_type == "clip"

    def preprocess_inputs(self, texts, images):
        padding = {"padding": "max_length", "truncation": True, "max_length": self.options.max_text_len}
        ids = self.tokenizer([(text or "").lower() for text in texts], return_tensors="pt", **padding).input_ids
        images = [image or Image.new("RGB", (9, 9)) for image in images]
        return ids, self.processor(images, return_tensors="pt").pixel_values.to(self.dtype)

    def split_layers(self, tower):
        layers, first_prompt_layer = list(tower.encoder.layers), self.options.first_prompt_layer
        return layers[:first_prompt_layer], layers[first_prompt_layer:]

    def run_lower_layers(self, tower, hidden_states, causal):
        for layer in self.split_layers(tower)[0]:
            hidden_states = hidden_states + run_attention(
                layer.self_attn, layer.layer_norm1(hidden_states), None, causal
            )
            hidden_states = hidden_states + layer.mlp(layer.layer_norm2(hidden_states))
        return hidden_states

    def run_upper_layers(self, tower, hidden_states, prompts, causal, drop):
        """Returns the outputs of the input tokens. The prompts go in front of them."""
        input_length, hidden_size = hidden_states.shape[1:]
        layers = self.split_layers(tower)[1]
        depth = len(tower.encoder.layers)
        first_prompt_layer = self.options.first_prompt_layer % depth - (depth - len(layers))  # in `layers`
        positions = torch.arange(input_length)  # in the engine's order, which decides the dropout masks
        update = None
        for index, layer in enumerate(layers):
            prefix = None
            if prompts is not None and 0 <= index - first_prompt_layer < prompts.shape[1]:
                prefix = prompts[:, index - first_prompt_layer, :, :hidden_size]
            inserted_length = prefix.shape[1] if prefix is not None and self.level == "input" else 0
            if causal:
                positions = positions + inserted_length
            if update is not None:
                hidden_states = hidden_states + drop(update, positions, 3 * index)
            if inserted_length:
                first_position = 0 if causal else hidden_states.shape[1]
                positions = torch.cat([first_position + torch.arange(inserted_length), positions])
                hidden_states = torch.cat([prefix, hidden_states], 1)
                prefix = None
            attention_output = run_attention(layer.self_attn, layer.layer_norm1(hidden_states), prefix, causal)
            hidden_states = hidden_states + drop(attention_output, positions, 3 * index + 1)
            activations = layer.mlp.activation_fn(layer.mlp.fc1(layer.layer_norm2(hidden_states)))
            update = layer.mlp.fc2(drop(activations, positions, 3 * index + 2))
        return (hidden_states + drop(update, positions, 3 * len(layers)))[:, -input_length:]

    def run_pool(self, hidden_states, drop):
        head, position = self.model.vision_model.head, torch.arange(1)
        site = 3 * len(self.split_layers(self.model.vision_model)[1])
        query = head.probe.expand(len(hidden_states), -1, -1)
        pooled = drop(head.attention(query, hidden_states, hidden_states)[0], position, site + 1)
        activations = drop(head.mlp.activation_fn(head.mlp.fc1(head.layernorm(pooled))), position, site + 2)
        return (pooled + drop(head.mlp.fc2(activations), position, site + 3))[:, 0]

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        def drop(tower_index, values, positions, site):
            return apply_dropout(values, 1024 * tower_index + site, dropout, dropout_keys, positions)

        drop_text, drop_image = partial(drop, 0), partial(drop, 1)
        text_model, vision_model = self.model.text_model, self.model.vision_model
        ids, pixels = self.preprocess_inputs(texts, images)
        cases = torch.as_tensor(cases).long()
        text = self.run_lower_layers(text_model, text_model.embeddings(ids), causal=self.is_clip)
        image = vision_model.embeddings(pixels)
        if self.is_clip:
            image = vision_model.pre_layrnorm(image)
            readout_positions = (ids == self.tokenizer.eos_token_id).int().argmax(1)
        else:
            readout_positions = torch.full_like(ids[:, 0], ids.shape[1] - 1)
        image = self.run_lower_layers(vision_model, image, causal=False)

        prompts = None
        if self.has_prompts:
            mask = F.pad(torch.arange(ids.shape[1]) <= readout_positions[:, None], (0, image.shape[1]), value=True)
            widened_text = F.pad(text, (0, image.shape[2] - text.shape[2]))
            prompts = self.compute_prompts(widened_text, image, mask, cases.tolist())
        text = text_model.final_layer_norm(self.run_upper_layers(text_model, text, prompts, self.is_clip, drop_text))
        text = text[range(len(ids)), readout_positions]
        image = vision_model.post_layernorm(self.run_upper_layers(vision_model, image, prompts, False, drop_image))
        if self.is_clip:
            outputs = self.model.text_projection(text), self.model.visual_projection(image[:, 0])
        else:
            outputs = text_model.head(text), self.run_pool(image, drop_image)
        return apply_dual_encoder_head(self.tensors, self.statistics, outputs, cases)
