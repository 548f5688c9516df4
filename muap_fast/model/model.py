"""A frozen backbone together with the method and the head that train on it."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.batching.features import Features
from muap_fast.config.model import ModelOptions
from muap_fast.data.dataset import Labels
from muap_fast.errors import ConfigError
from muap_fast.model.encoder import Encoder, plan_encoder
from muap_fast.model.heads import Head, ProbeHead
from muap_fast.model.losses import compute_sample_losses
from muap_fast.model.method_caller import MethodCaller
from muap_fast.model.methods import get_method_class
from muap_fast.model.trainables import build_trainables
from muap_fast.runtime.device_config import DeviceConfig


def validate_model_settings(backbone: Backbone, options: ModelOptions, dropout: float | None = None) -> None:
    """Raises ConfigError unless the backbone supports the settings and the method supports the backbone."""
    backbone.validate_settings(options, dropout)
    get_method_class(options.method).validate_backbone(backbone)


class _HeadLoss(nn.Module):
    """Exposes `Head.compute_losses` as `forward`, the only method that `functional_call` can run."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Features, loss_function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.head.compute_losses(features.values, features.present, loss_function)


class Model:
    """Holds the method and the head as `trainables`, and the frozen towers as `encoder`. An `Executor` runs it.

    `options.max_text_len` and `options.norm_epsilon` must be resolved.
    `seed`, `dropout`, `label_smoothing`, `fp8_backward` and `class_weights` matter only in training. `head` replaces
    the method's own, and `prefix_depths` is as in `plan_encoder`.
    """

    def __init__(
        self,
        backbone: Backbone,
        options: ModelOptions,
        labels: Labels,
        device_config: DeviceConfig,
        *,
        seed: int = 0,
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        fp8_backward: bool = False,
        class_weights: Tensor | None = None,
        head: Head | None = None,
        prefix_depths: Sequence[int] | None = None,
    ) -> None:
        assert options.max_text_len is not None
        device = device_config.device
        self.backbone = backbone
        self.options = options
        self.labels = labels
        self.device_config = device_config
        self.dropout = dropout
        self.label_smoothing = label_smoothing
        self.fp8_backward = fp8_backward
        self.class_weights = None if class_weights is None else class_weights.to(device)
        self.text_embedder = backbone.text_embedder.interpolate_positions(options.max_text_len)
        self.trainables = build_trainables(options, backbone, len(labels.names), seed, head).to(device)
        self.method_caller = MethodCaller(self.trainables.method, backbone, seed, device)
        self.encoder = self._plan_encoder(prefix_depths)
        if fp8_backward and self.method_caller.initial_factors:
            raise ConfigError(f"--fp8-backward does not support the low-rank factors of --method {options.method}")
        if fp8_backward and (self.method_caller.dense_layout or self.encoder.placement.overwritten_length):
            raise ConfigError(f"--fp8-backward does not support --method {options.method}")
        self._head_loss = _HeadLoss(self.trainables.head)

    def _plan_encoder(self, prefix_depths: Sequence[int] | None = None) -> Encoder:
        method = self.trainables.method
        epsilon = self.options.norm_epsilon
        assert epsilon is not None
        towers = list(self.backbone.towers)
        if epsilon != towers[0].epsilon:  # The default is the first tower's, and then each tower keeps its own.
            towers = [replace(tower, epsilon=epsilon) for tower in towers]
        towers = [method.adapt_tower(tower, self.options) for tower in towers]
        return plan_encoder(
            towers,
            self.method_caller.placement,
            method.first_prompt_layer,
            self.method_caller.initial_factors,
            prefix_depths,
            dense_layout=self.method_caller.dense_layout,
            shares_prompts=method.shares_prompts and not self.backbone.is_pair,
            encodes_placeholders=method.encodes_placeholders,
        )

    @property
    def has_dropout(self) -> bool:
        """Whether a training batch needs dropout keys."""
        return bool(self.dropout or self.method_caller.dense_layout.weight_dropout)

    @property
    def starts_from_probe(self) -> bool:
        """Whether the head can be fitted on cached features, before any optimizer step."""
        return self.backbone.is_cacheable and isinstance(self.trainables.head, ProbeHead)

    def with_options(self, **changes: Any) -> "Model":
        """Returns a model that shares these trainables, under settings that change only `adapt_tower`'s result."""
        model = copy(self)
        model.options = self.options.replace(**changes)
        model.encoder = model._plan_encoder()
        return model

    def build_probe(self, head: Head | None) -> "Model":
        """Returns a model with `head`, or the probe's own, on the unadapted towers. It shares this model's cache."""
        return Model(
            self.backbone,
            self.options.get_probe_options(),
            self.labels,
            self.device_config,
            class_weights=self.class_weights,
            head=head,
            prefix_depths=[len(prefix.layers) for prefix in self.encoder.frozen_prefixes],
        )

    def compute_logits(self, features: Features) -> Tensor:
        """Returns the head's logits [samples, classes] for `features`."""
        return self.trainables.head(features.values, features.present)

    def compute_head_gradients(self, features: Features, targets: Tensor, grad_scale: Tensor) -> Sequence[Tensor]:
        """Returns the summed loss, and its gradients times `grad_scale` for `features.matrix` and the head."""
        # The parameters are detached, so that the capture of a CUDA graph never meets their autograd nodes.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self._head_loss.named_parameters()}
        matrix = features.matrix.detach().requires_grad_()
        loss_function = partial(
            compute_sample_losses, targets=targets, smoothing=self.label_smoothing, class_weights=self.class_weights
        )
        with torch.enable_grad():
            arguments = Features(features.specs, matrix, features.presence), loss_function
            loss = torch.func.functional_call(self._head_loss, leaves, arguments).sum()
            return loss.detach(), *torch.autograd.grad(loss, [matrix, *leaves.values()], grad_scale)
