"""`--method ma` as a padded batch [token, text, image] through transformers' ViltModel, with a mask for each view."""

import numpy as np
import torch

from muap_fast.batching.views import DROPOUT_KEY_OFFSET
from tests.support.reference_vilt import (
    ReferenceVilt,
    apply_dropout,
    compute_task_loss,
    finish_layer,
    make_attention_bias,
)

VIEWS = ["joint", "image", "text"]
VIEWS_BY_CASE = {0: VIEWS, 1: ["image"], 2: ["text"]}  # The first one predicts.


class ReferenceMa(ReferenceVilt):
    def compute_view_logits(self, view, text, image, mask, dropout, dropout_keys):
        view_index = VIEWS.index(view)
        is_image = torch.arange(1 + mask.shape[1]) > text.shape[1]
        is_in_view = torch.cat([mask[:, :1], mask], 1) & {"joint": True, "image": is_image, "text": ~is_image}[view]
        is_in_view[:, 0] = True
        # The engine's order, which decides the dropout masks, is the image, the text, and then the class token.
        order = torch.cat([is_image.nonzero()[:, 0], torch.arange(1, 1 + text.shape[1]), torch.tensor([0])])
        positions = (is_in_view[:, order].cumsum(1) - 1)[:, order.argsort()]
        view_keys = dropout_keys.astype(np.int64) + view_index * DROPOUT_KEY_OFFSET

        def drop(values, site):
            return apply_dropout(values, site, dropout, view_keys, positions)

        embeddings = drop(torch.cat([text[:, :1], text, image], 1), 0)
        embeddings = embeddings + self.model.embeddings.token_type_embeddings(is_image.long())
        class_token = self.tensors["prompts.tokens"][view_index].expand_as(embeddings[:, :1])
        hidden_states = torch.cat([class_token, embeddings[:, 1:]], 1)
        for layer_index, block in enumerate(self.model.encoder.layer):
            is_visible = is_in_view[:, None, None]
            if view == "joint" and layer_index < self.options.fusion_layer:
                is_visible = is_visible & (is_image[:, None] == is_image)
            bias = make_attention_bias(is_visible, self.dtype)
            if dropout:
                context = block.attention.attention(block.layernorm_before(hidden_states), bias)[0]
                hidden_states = finish_layer(block, layer_index, hidden_states, context, drop)
            else:
                hidden_states = block(hidden_states, bias)[0]
        return self.apply_head(hidden_states[:, 0], f"{view}.")

    def compute_logits(self, texts, images, cases, dropout=0.0, dropout_keys=None):
        embedded = self.embed_samples(texts, images, cases, keep_patch_order=bool(dropout))
        by_view = {view: self.compute_view_logits(view, *embedded, dropout, dropout_keys) for view in VIEWS}
        self.logits_by_sample = [
            torch.stack([by_view[view][index] for view in VIEWS_BY_CASE[case]]) for index, case in enumerate(cases)
        ]
        return torch.stack([view_logits[0] for view_logits in self.logits_by_sample])

    def compute_loss(self, logits, targets):
        losses = [
            compute_task_loss(view_logits, np.stack([target] * len(view_logits)))
            for view_logits, target in zip(self.logits_by_sample, targets, strict=True)
        ]
        return torch.stack(losses).mean()
