"""MoRA and DCP in plain PyTorch: padded batches through transformers' SigLIP or CLIP, differentiated by autograd.

They share only the adapter's tensor names with the engine. The tests run them in float64 as its reference.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MISSING_CASES = {"text": 1, "image": 2}  # by tower name
PROJECTION_MODULES = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}


class BaselineAdapter(nn.Module):
    """Modifies the frozen `model`. The trainable `tensors` have the adapter's names, and are not copied."""

    def __init__(self, model: Any, options: Any, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.model = model
        self.options = options
        self.is_clip = model.config.model_type == "clip"
        self.towers = {"text": model.text_model, "image": model.vision_model}
        self.tensors = {name: nn.Parameter(tensor.detach()) for name, tensor in tensors.items()}
        for name, parameter in self.tensors.items():
            self.register_parameter(name.replace(".", "/"), parameter)

    def apply_linear(self, name: str, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def run_layer(self, tower_name: str, layer_index: int, hidden_states: Tensor) -> Tensor:
        mask = None
        if self.is_clip and tower_name == "text":
            mask = hidden_states.new_full((hidden_states.shape[1],) * 2, -torch.inf).triu(1)
        return self.towers[tower_name].encoder.layers[layer_index](hidden_states, mask)

    def count_frozen_layers(self, tower_name: str) -> int:
        """Returns the number of layers below the first that the method adapts."""
        raise NotImplementedError

    def run_frozen_layers(self, tower_name: str, inputs: Tensor) -> Tensor:
        """Maps token ids or pixels to hidden states [samples, tokens, hidden_size]."""
        tower = self.towers[tower_name]
        hidden_states = tower.embeddings(inputs)
        if self.is_clip and tower_name == "image":
            hidden_states = tower.pre_layrnorm(hidden_states)
        for layer_index in range(self.count_frozen_layers(tower_name)):
            hidden_states = self.run_layer(tower_name, layer_index, hidden_states)
        return hidden_states

    def pool_tokens(self, tower_name: str, hidden_states: Tensor, lengths: Tensor | None) -> Tensor:
        """Returns the tower's output. `lengths` [samples] counts the tokens before the padding, for CLIP's texts."""
        tower = self.towers[tower_name]
        if tower_name == "image":
            if self.is_clip:
                return self.model.visual_projection(tower.post_layernorm(hidden_states[:, 0]))
            return tower.head(tower.post_layernorm(hidden_states))
        if lengths is None:
            return tower.head(tower.final_layer_norm(hidden_states[:, -1]))
        end_tokens = hidden_states[torch.arange(len(lengths), device=lengths.device), lengths - 1]
        return self.model.text_projection(tower.final_layer_norm(end_tokens))

    def compute_case_prompts(self) -> dict[str, Tensor | None]:
        """Returns, once a step, the `case_prompts` of each tower's `encode_tokens`."""
        return dict.fromkeys(self.towers)

    def encode_tokens(
        self, tower_name: str, hidden_states: Tensor, lengths: Tensor | None, cases: Tensor, case_prompts: Any
    ) -> Tensor:
        """Maps the result of `run_frozen_layers` to the tower's features [samples, output size]."""
        raise NotImplementedError

    def classify_features(self, features: list[Tensor]) -> Tensor:
        return self.apply_linear("classifier", torch.cat(features, dim=1))


class MoraLinear(nn.Module):
    """Replaces `linear`, which is the projection `projection_index` in the adapted layer `layer_index` of a tower."""

    def __init__(
        self, adapter: BaselineAdapter, linear: nn.Linear, tower_name: str, layer_index: int, projection_index: int
    ) -> None:
        super().__init__()
        self.linear = linear
        self.dropout: Any = nn.Dropout(adapter.options.mora_dropout)
        self._alpha = adapter.options.mora_alpha
        self._tensors = adapter.tensors
        self._prefix = f"prompts.{tower_name}"
        self._other_prefix = "prompts.image" if tower_name == "text" else "prompts.text"
        self._index = layer_index, projection_index

    def forward(self, inputs: Tensor) -> Tensor:
        shared, other = (self._tensors[f"{name}.shared"][self._index[0]] for name in (self._prefix, self._other_prefix))
        a, b, shared_magnitude, projection_magnitude = (
            self._tensors[f"{self._prefix}.{name}"][self._index]
            for name in ("a", "b", "shared_magnitude", "projection_magnitude")
        )
        pretrained = self.linear.weight.to(a.dtype)
        shared_weight = F.normalize(pretrained + self._alpha * shared @ (other.T @ other) @ shared.T, dim=0, eps=1e-5)
        projection_weight = F.normalize(pretrained + self._alpha * (a @ b).T, dim=0, eps=1e-5)
        weight = shared_magnitude * shared_weight + projection_magnitude * projection_weight
        return F.linear(self.dropout(inputs), weight, self.linear.bias)


class BaselineMora(BaselineAdapter):
    """The input for a missing modality must be a white image or an empty text."""

    def __init__(self, model: Any, options: Any, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(model, options, tensors)
        for tower_name, tower in self.towers.items():
            for layer_index, layer in enumerate(tower.encoder.layers[-options.mora_layers :]):
                for projection_index, projection in enumerate(options.mora_targets.split(",")):
                    linear = layer.self_attn.get_submodule(PROJECTION_MODULES[projection])
                    adapted = MoraLinear(self, linear, tower_name, layer_index, projection_index)
                    layer.self_attn.set_submodule(PROJECTION_MODULES[projection], adapted)

    def count_frozen_layers(self, tower_name: str) -> int:
        return len(self.towers[tower_name].encoder.layers) - self.options.mora_layers

    def encode_tokens(
        self, tower_name: str, hidden_states: Tensor, lengths: Tensor | None, cases: Tensor, case_prompts: Any
    ) -> Tensor:
        for layer_index in range(self.count_frozen_layers(tower_name), len(self.towers[tower_name].encoder.layers)):
            hidden_states = self.run_layer(tower_name, layer_index, hidden_states)
        return self.pool_tokens(tower_name, hidden_states, lengths)


class BaselineDcp(BaselineAdapter):
    def __init__(self, model: Any, options: Any, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(model, options, tensors)
        image_prefix = "readouts.image.norm_" if self.is_clip else "prompts.image.pool_norm."
        norms = {"readouts.text.norm_": model.text_model.final_layer_norm}
        norms[image_prefix] = model.vision_model.post_layernorm
        for prefix, norm in norms.items():
            if not (options.start_from_probe and prefix.startswith("readouts")):  # The probe's head has no readouts.
                norm.weight, norm.bias = self.tensors[f"{prefix}weight"], self.tensors[f"{prefix}bias"]
        if self.is_clip and not options.start_from_probe:
            model.visual_projection.weight = self.tensors["readouts.image.projection.weight"]

    def count_frozen_layers(self, tower_name: str) -> int:
        return self.options.first_prompt_layer % len(self.towers[tower_name].encoder.layers)

    def _apply_bottleneck(self, name: str, inputs: Tensor) -> Tensor:
        return self.apply_linear(f"{name}.up", F.gelu(self.apply_linear(f"{name}.down", inputs)))

    def compute_case_prompts(self) -> dict[str, Tensor | None]:
        """Returns [cases, each layer's correlated prompt and then the common one, prompt length, hidden_size]."""
        previous = []
        for name, missing_case in MISSING_CASES.items():
            present_seed, missing_seed = self.tensors[f"prompts.{name}.seeds"]
            previous.append(torch.stack([missing_seed if case == missing_case else present_seed for case in range(3)]))
        prompts: dict[str, list[Tensor]] = {name: [] for name in self.towers}
        for layer_index in range(self.options.prompt_layers):
            joint = torch.cat(previous, dim=2)
            for name, layer_prompts in prompts.items():
                prefix = f"prompts.{name}.correlated.{layer_index}"
                scale, shift = self.tensors[f"{prefix}.norm.weight"], self.tensors[f"{prefix}.norm.bias"]
                layer_prompts.append(self._apply_bottleneck(prefix, F.layer_norm(joint, scale.shape, scale, shift)))
            previous = [layer_prompts[-1] for layer_prompts in prompts.values()]
        for name, layer_prompts in prompts.items():
            layer_prompts.append(self._apply_bottleneck(f"prompts.{name}.common", self.tensors["prompts.common_seeds"]))
        return {name: torch.stack(layer_prompts, dim=1) for name, layer_prompts in prompts.items()}

    def compute_dynamic_prompts(self, tower_name: str, tokens: Tensor, lengths: Tensor | None, cases: Tensor) -> Tensor:
        prefix = f"prompts.{tower_name}.dynamic"
        queries = self.apply_linear(f"{prefix}.query", self.tensors[f"{prefix}.queries"][cases])
        keys = F.linear(tokens, self.tensors[f"{prefix}.key.weight"])
        values = self.apply_linear(f"{prefix}.value", tokens)
        is_visible = None
        if lengths is not None:
            is_visible = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None, None]
        return self.apply_linear(f"{prefix}.output", F.scaled_dot_product_attention(queries, keys, values, is_visible))

    def encode_tokens(
        self, tower_name: str, hidden_states: Tensor, lengths: Tensor | None, cases: Tensor, case_prompts: Any
    ) -> Tensor:
        *correlated, common = case_prompts[cases].to(hidden_states.dtype).unbind(1)
        dynamic = self.compute_dynamic_prompts(tower_name, hidden_states, lengths, cases)
        prompt_length = common.shape[1]
        hidden_states = torch.cat([correlated[0], common, dynamic, hidden_states], dim=1)
        first_layer = self.count_frozen_layers(tower_name)
        for offset in range(len(self.towers[tower_name].encoder.layers) - first_layer):
            if 0 < offset < len(correlated):
                hidden_states = torch.cat([correlated[offset], hidden_states[:, prompt_length:]], dim=1)
            hidden_states = self.run_layer(tower_name, first_layer + offset, hidden_states)
        features = self.pool_tokens(tower_name, hidden_states[:, 3 * prompt_length :], lengths)
        return features * (cases != MISSING_CASES[tower_name])[:, None]


BASELINE_ADAPTERS: dict[str, type[BaselineAdapter]] = {"mora": BaselineMora, "dcp": BaselineDcp}  # by method name
