"""The base class of all methods, and their registry."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.tower import Tower
from muap_fast.config.model import ModelOptions, UndeclaredOptions, register_options
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import MODALITIES
from muap_fast.model.dense import PromptAttention, WeightUpdate
from muap_fast.model.heads import INITIAL_STD, Head, build_default_head
from muap_fast.model.low_rank import LowRankFactors, LowRankTarget
from muap_fast.model.methods.embedded_samples import EmbeddedSamples
from muap_kernels.dispatch.dispatcher import KernelDispatcher
from muap_kernels.primitives.varlen import CASE_COUNT


class Prompts(NamedTuple):
    """Float32 tensors with an entry for each of the 3 missing cases or, from `per_sample`, for each sample."""

    table: Tensor  # [entries, prompted layers, prompt length, hidden_size]
    divergence: Tensor | None = None  # [cases]: a loss term whose weight the schedule sets
    loss: Tensor | None = None  # [entries]: added to the loss of the entry's samples


class PromptMethod(nn.Module):
    """`class Mine(PromptMethod, name="mine")` registers a method, and `--method mine` selects it.

    `width` is the backbone's hidden size. Every method of this class has a default, so a subclass overrides only
    what it needs.
    """

    registry: ClassVar[dict[str, type["PromptMethod"]]] = {}
    # At input level the prompts are inserted as tokens. At attention level they are extra keys and values.
    level: Literal["input", "attention"] = "input"
    # At input level, if this is not 0, only the first prompted layer inserts its tokens. Each later one overwrites the
    # first this many of them with its own first tokens, and the rest of its entry in the table is ignored.
    overwritten_length: int = 0
    has_prompts: bool = True  # Otherwise the default table is empty.
    # Every tower reads the table's leading columns. Otherwise the table has the towers' columns side by side,
    # as it always has for a pair of encoders.
    shares_prompts: bool = True
    # The rate of dropout on the input of each projection in `get_weight_updates`, which must be a query, key or value.
    weight_dropout: float = 0.0
    # Whether the feature of a missing modality is its tower's output for a white image or an empty text, and not zeros.
    encodes_placeholders: bool = False
    # Beyond text and image, the modalities are frozen features of the head. No training step reads those.
    max_modalities: ClassVar[int] = len(MODALITIES)
    # Whether every step runs the same tensor operations on the parameters, so that a CUDA graph can replay them.
    is_static: bool = False
    Options: ClassVar[type[ModelOptions]] = UndeclaredOptions  # A nested subclass declares the method's settings.

    def __init_subclass__(cls, name: str, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_options(name, cls.Options)
        cls.registry[name] = cls

    def __init__(self, options: ModelOptions, width: int) -> None:
        super().__init__()
        self.first_prompt_layer = options.first_prompt_layer
        self._zeros = nn.Buffer(torch.zeros(()), persistent=False)
        prompt_shape = (options.prompt_layers, options.prompt_length) if self.has_prompts else (0, 0)
        self._default_table_shape = CASE_COUNT, *prompt_shape, width

    @classmethod
    def validate_backbone(cls, backbone: Backbone) -> None:
        """Raises ConfigError if the method cannot run on `backbone`."""

    @classmethod
    def build_method(cls, options: Any, backbone: Backbone) -> Self:
        """Override this if the constructor needs more of `backbone` than its hidden size."""
        return cls(options, backbone.hidden_size)

    @classmethod
    def build_head(cls, options: Any, backbone: Backbone, class_count: int) -> Head:
        return build_default_head(backbone, class_count)

    def adapt_tower(self, tower: Tower, options: Any) -> Tower:
        """Returns `tower` with the sequence format that the method needs."""
        return tower

    def forward(self, run: KernelDispatcher) -> Prompts:
        """Returns each case's prompts, once a step. They are zeros by default. `run` dispatches fused operations."""
        return Prompts(self._zeros.expand(self._default_table_shape))

    def per_sample(self, prompts: Tensor, samples: EmbeddedSamples) -> Prompts:
        """Returns the prompts of one micro-batch's samples. `prompts` has their cases' entries of the table."""
        return Prompts(prompts)

    @property
    def is_per_sample(self) -> bool:
        """If False, `per_sample` is not called, and the kernels read the table of cases directly."""
        return type(self).per_sample is not PromptMethod.per_sample

    def get_low_rank_factors(self) -> Mapping[LowRankTarget, LowRankFactors]:
        """Returns factors A and B for each projection that becomes W + B A.

        The keys, their order and the shapes must not change between calls.
        """
        return {}

    def flatten_low_rank_factors(self) -> Tensor:
        """Returns A and then B of each item of `get_low_rank_factors`, flattened and concatenated, once a step."""
        return torch.cat([factor.flatten() for pair in self.get_low_rank_factors().values() for factor in pair])

    def get_weight_updates(self) -> Mapping[LowRankTarget, WeightUpdate]:
        """Returns, once a step, a dense update for each projection whose weight W becomes W + `WeightUpdate.weight`.

        The keys, their order and the shapes must not change between calls.
        """
        return {}

    def get_prompt_attention(self) -> Mapping[str, PromptAttention]:
        """Returns, once a step and by `Tower.name`, how a unimodal tower's prompts depend on its input tokens.

        The keys, their order and the shapes must not change between calls.
        """
        return {}

    def alternating(self) -> dict[str, nn.Parameter]:
        """Returns the `text` and `image` prompts that the schedule freezes in turn. Without them, all always train."""
        return {}

    def public_tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and buffers, or views that cover them, under their names in the adapter."""
        tensors: dict[str, Tensor] = dict(self.named_parameters())
        persistent_names = self.state_dict().keys()
        for name, buffer in self.named_buffers():
            # An adapter holds only finite floats, so the constructor must restore counters and masks of -inf.
            if name in persistent_names and buffer.is_floating_point() and buffer.isfinite().all():
                tensors[name] = buffer
        return {f"prompts.{name}": tensor for name, tensor in tensors.items()}


def get_method_class(name: str) -> type[PromptMethod]:
    if name not in PromptMethod.registry:
        names = ", ".join(sorted(PromptMethod.registry))
        raise ConfigError(f"--method must be one of {names}, not {name!r}; import a custom method before using it")
    return PromptMethod.registry[name]


def make_initial_prompt(options: ModelOptions, hidden_size: int, positions_of_ones: Sequence[int]) -> Tensor:
    """Returns [layers, prompt length, hidden_size]. `positions_of_ones` applies under --prompt-init authors."""
    prompt = torch.zeros(options.prompt_layers, options.prompt_length, hidden_size)
    if options.prompt_init == "normal":
        return prompt.normal_(std=INITIAL_STD)
    prompt[:, [position for position in positions_of_ones if position < options.prompt_length]] = 1
    return prompt
