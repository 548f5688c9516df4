"""The methods as the papers state them: a padded batch through transformers' ViltModel, differentiated by autograd.

The reference shares nothing with the engine except the adapter's tensor names and the dropout masks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, ViltModel

from muap_kernels.primitives.dropout import Dropout

TEXT_MISSING, IMAGE_MISSING = 1, 2


def apply_dropout(values, site, rate, sample_keys, positions):
    """`values` is [samples, tokens, size], and `positions` has each token's position in the engine's sequence."""
    if not rate:
        return values
    token_keys = (sample_keys[:, None].astype(np.int64) + positions.numpy() * 0x9E3779B1).astype(np.int32)
    factors = Dropout(torch.tensor(token_keys).flatten(), site, rate).compute_factors(values.shape[2])
    return values * factors.view_as(values)


def make_attention_bias(is_visible, dtype):
    return torch.zeros(is_visible.shape, dtype=dtype).masked_fill(~is_visible, -torch.inf)


def attend_with_prefix(projections, head_count, inputs, prefix, is_visible):
    """`projections` are the query, key and value Linears. `prefix` is [samples, keys + values, hidden_size]."""

    def split_heads(tokens):
        return tokens.unflatten(2, (head_count, -1)).transpose(1, 2)

    queries, keys, values = (projection(inputs) for projection in projections)
    prefix_keys, prefix_values = prefix.chunk(2, 1)
    keys = torch.cat([prefix_keys, keys], 1)
    values = torch.cat([prefix_values, values], 1)
    is_visible = F.pad(is_visible, (prefix_keys.shape[1], 0), value=True)
    context = F.scaled_dot_product_attention(split_heads(queries), split_heads(keys), split_heads(values), is_visible)
    return context.transpose(1, 2).flatten(2)


def finish_layer(block, layer_index, hidden_states, context, drop):
    """Runs what follows the attention in a ViLT `block`, with the papers' dropout sites."""
    hidden_states = hidden_states + drop(block.attention.output.dense(context), 3 * layer_index + 1)
    activations = drop(block.intermediate(block.layernorm_after(hidden_states)), 3 * layer_index + 2)
    return hidden_states + drop(block.output.dense(activations), 3 * layer_index + 3)


def compute_task_loss(logits, targets, smoothing=0.0):
    targets = torch.as_tensor(targets)
    if targets.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))
    return F.cross_entropy(logits, targets, label_smoothing=smoothing)


class ReferenceModel:
    """The prompts and the losses, which are the same on every backbone."""

    def __init__(self, backbone, options, tensors, dtype):
        self.tokenizer = AutoTokenizer.from_pretrained(backbone)
        self.options = options
        self.dtype = dtype
        self.level = getattr(options, "level", "input")
        self.method_loss = 0
        self.tensors = {name: tensor.cpu().to(dtype, copy=True).requires_grad_() for name, tensor in tensors.items()}
        self.has_prompts = any(name.startswith("prompts.") and "lora" not in name for name in tensors)

    def apply_f_missing(self, direction, source_prompts):
        names = ("norm_weight", "norm_bias", "weight", "bias")
        stacked_weights = [self.tensors[f"f_missing.{direction}.{name}"] for name in names]
        generated = []
        for prompt, norm_weight, norm_bias, weight, bias in zip(source_prompts, *stacked_weights, strict=True):
            normalized = F.layer_norm(prompt, prompt.shape[1:], norm_weight, norm_bias)
            generated.append(F.gelu(F.linear(normalized, weight, bias)) + prompt)
        return torch.stack(generated)

    def get_text_and_image_prompts(self, case):
        text, image = self.tensors["prompts.text"], self.tensors["prompts.image"]
        if case == TEXT_MISSING:
            return self.apply_f_missing("text", image), image
        if case == IMAGE_MISSING:
            return text, self.apply_f_missing("image", text)
        return text, image

    def compute_case_prompt(self, case):
        if "prompts.table" in self.tensors:
            return self.tensors["prompts.table"][case]
        text, image = self.get_text_and_image_prompts(case)
        return text + image if self.options.fusion == "head" else torch.cat([text, image], 1)

    def compute_prompts(self, text, image, mask, cases):
        """Returns [samples, layers, length, hidden_size]. A per-sample method also reads the padded embeddings."""
        return torch.stack([self.compute_case_prompt(case) for case in cases])

    def compute_divergence(self, cases):
        total = 0
        for text, image in map(self.get_text_and_image_prompts, cases):
            total = total + (image.softmax(2) * (image.log_softmax(2) - text.log_softmax(2))).sum()
        return total / len(cases)

    def compute_loss(self, logits, targets):
        """`logits` is the result of the last call of `compute_logits`."""
        return compute_task_loss(logits, targets)


class ReferenceVilt(ReferenceModel):
    def __init__(self, backbone, options, tensors, dtype=torch.float64):
        super().__init__(backbone, options, tensors, dtype)
        self.model = ViltModel.from_pretrained(backbone).to(dtype).eval().requires_grad_(False)
        for module in [*self.model.encoder.modules(), self.model.layernorm]:
            if isinstance(module, torch.nn.LayerNorm) and options.norm_epsilon:
                module.eps = options.norm_epsilon
        text_embeddings = self.model.embeddings.text_embeddings
        if options.max_text_len > len(text_embeddings.position_embeddings.weight):
            table = text_embeddings.position_embeddings.weight[None, None]
            interpolated = F.interpolate(table, (options.max_text_len, table.shape[3]), mode="bilinear")[0, 0]
            text_embeddings.position_embeddings = torch.nn.Embedding.from_pretrained(interpolated)

    def embed_image(self, image, case, keep_patch_order):
        """`image` must already have its final size."""
        embeddings, side = self.model.embeddings, self.model.config.image_size
        if case == IMAGE_MISSING:
            pixels = torch.ones(1, 3, side, side, dtype=self.dtype)
        else:
            pixels = torch.tensor(np.array(image), dtype=self.dtype).permute(2, 0, 1)[None] / 127.5 - 1
        if keep_patch_order:  # visual_embed shuffles the patches, which would separate them from their dropout masks.
            patches = embeddings.patch_embeddings(pixels).flatten(2).mT
            tokens = (torch.cat([embeddings.cls_token, patches], 1) + embeddings.position_embeddings)[0]
        else:
            tokens = embeddings.visual_embed(pixels, torch.ones_like(pixels[:, 0]), -1)[0][0]
        return tokens[:1] if case == IMAGE_MISSING and self.options.placeholder == "drop" else tokens

    def embed_samples(self, texts, images, cases, keep_patch_order):
        """Returns the padded text and image embeddings, and the mask over their concatenation."""
        texts = ["" if case == TEXT_MISSING else text for text, case in zip(texts, cases, strict=True)]
        max_length = self.options.max_text_len
        encoding = self.tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        ids = encoding.input_ids
        text = self.model.embeddings.text_embeddings(ids, torch.zeros_like(ids), torch.arange(ids.shape[1])[None])
        image_tokens = [self.embed_image(*pair, keep_patch_order) for pair in zip(images, cases, strict=True)]
        image_mask = pad_sequence([torch.ones(len(tokens)) for tokens in image_tokens], batch_first=True)
        mask = torch.cat([encoding.attention_mask, image_mask], 1).bool()
        return text, pad_sequence(image_tokens, batch_first=True), mask

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        options = self.options
        text, image, mask = self.embed_samples(texts, images, cases, keep_patch_order=bool(dropout))
        positions = mask.cumsum(1) - 1
        first_text_token = 0

        def drop(values, site):
            return apply_dropout(values, site, dropout, dropout_keys, positions)

        token_types = torch.tensor([0] * text.shape[1] + [1] * image.shape[1])
        hidden_states = drop(torch.cat([text, image], 1), 0) + self.model.embeddings.token_type_embeddings(token_types)
        prompts = self.compute_prompts(text, image, mask, cases) if self.has_prompts else None
        for layer_index, block in enumerate(self.model.encoder.layer):
            prompt_index = layer_index - options.first_prompt_layer
            is_prompted = prompts is not None and 0 <= prompt_index < options.prompt_layers
            has_prefix = is_prompted and self.level == "attention"
            if is_prompted and not has_prefix:  # The prompts go in front, as in the papers.
                length = prompts.shape[2]
                positions = torch.cat([mask.sum(1, keepdim=True) + torch.arange(length), positions], 1)
                hidden_states = torch.cat([prompts[:, prompt_index], hidden_states], 1)
                mask = F.pad(mask, (length, 0), value=True)
                first_text_token += length
            bias = make_attention_bias(mask[:, None, None], self.dtype)
            if not dropout and not has_prefix:
                hidden_states = block(hidden_states, bias)[0]
                continue
            attention, normalized = block.attention.attention, block.layernorm_before(hidden_states)
            if has_prefix:
                projections = attention.query, attention.key, attention.value
                context = attend_with_prefix(
                    projections,
                    attention.num_attention_heads,
                    normalized,
                    prompts[:, prompt_index],
                    mask[:, None, None],
                )
            else:
                context = attention(normalized, bias)[0]
            hidden_states = finish_layer(block, layer_index, hidden_states, context, drop)
        return self.apply_head(hidden_states[:, first_text_token])

    def apply_head(self, hidden_states, prefix=""):
        return apply_pooler_head(self.tensors, self.model.layernorm(hidden_states), prefix)


def apply_pooler_head(tensors, features, prefix=""):
    def get_weights(name):
        return tensors[f"{prefix}{name}.weight"], tensors[f"{prefix}{name}.bias"]

    pooled = F.linear(features, *get_weights("pooler")).tanh()
    hidden = F.linear(pooled, *get_weights("classifier.hidden"))
    hidden = F.gelu(F.layer_norm(hidden, hidden.shape[-1:], *get_weights("classifier.norm")))
    return F.linear(hidden, *get_weights("classifier.out"))
