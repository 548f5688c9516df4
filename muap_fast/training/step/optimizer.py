"""AdamW that leaves a frozen prompt unchanged, and skips any step whose gradient is not finite."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muap_fast.config.presets import DEFAULT_WEIGHT_DECAY
from muap_fast.errors import DeviceError
from muap_fast.model.trainables import Trainables
from muap_fast.runtime.transfers import upload_values

BETAS = (0.9, 0.98)
EPSILON = 1e-8
# The dynamic loss scale for fp16. It shrinks on an overflow, and grows after GROWTH_INTERVAL steps without one.
INITIAL_LOSS_SCALE = 2.0**12
GROWTH_FACTOR = 2.0
BACKOFF_FACTOR = 0.5
GROWTH_INTERVAL = 200


def import_apex_adam() -> Any:
    """Returns apex's `FusedAdam` class, or raises `DeviceError` if it cannot run."""
    try:
        from apex.multi_tensor_apply import multi_tensor_applier
        from apex.optimizers import FusedAdam
    except ImportError as error:
        raise DeviceError(
            "--optimizer apex needs NVIDIA's apex, built from source with its CUDA extensions or from NVIDIA's "
            "containers (PyPI's `apex` is another project). The default, --optimizer torch, has no such dependency."
        ) from error
    if not multi_tensor_applier.available:
        raise DeviceError("--optimizer apex needs NVIDIA's apex, and this one was built without its CUDA extensions")
    return FusedAdam


class _GroupKey(NamedTuple):
    prompt_name: str | None
    weight_decay: float
    lr_scale: float


def _build_parameter_groups(trainables: Trainables, head_lr_scale: float, weight_decay: float) -> list[dict[str, Any]]:
    """Groups the parameters by weight decay and learning rate. Each prompt that can be frozen has a separate group."""
    prompt_names = {parameter: name for name, parameter in trainables.method.alternating().items()}
    parameters_by_key: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in trainables.named_parameters():
        is_bias_or_norm = name.endswith("bias") or "norm" in name
        key = _GroupKey(
            prompt_name=prompt_names.get(parameter),
            weight_decay=0.0 if is_bias_or_norm else weight_decay,
            lr_scale=head_lr_scale if name.startswith("head.") else 1.0,
        )
        parameters_by_key[key].append(parameter)
    return [{"params": parameters, **key._asdict()} for key, parameters in parameters_by_key.items()]


class Optimizer:
    """Owns `torch_optimizer`, which DeepSpeed steps. The hooks on it run after the gradients have been averaged.

    `implementation` is "torch" or "apex". `scales_loss` enables the dynamic loss scale.
    """

    def __init__(
        self,
        trainables: Trainables,
        implementation: str,
        scales_loss: bool,
        head_lr_scale: float = 1.0,
        weight_decay: float = DEFAULT_WEIGHT_DECAY,
    ) -> None:
        self._parameter_names = {parameter: name for name, parameter in trainables.named_parameters()}
        self._is_apex = implementation == "apex"
        self._scales_loss = scales_loss
        create_optimizer = import_apex_adam() if self._is_apex else partial(torch.optim.AdamW, fused=True)
        groups = _build_parameter_groups(trainables, head_lr_scale, weight_decay)
        self.torch_optimizer: Any = create_optimizer(groups, lr=0.0, betas=BETAS, eps=EPSILON)
        self.torch_optimizer.register_step_pre_hook(self._set_capturable_flag)
        self.torch_optimizer.register_step_pre_hook(self._filter_gradients)
        self.torch_optimizer.register_step_post_hook(self._restore_skipped_step_counts)
        self._groups: list[dict[str, Any]] = self.torch_optimizer.param_groups
        self._skipped_groups: list[dict[str, Any]] = []  # The groups that the current step does not update.

        device = next(trainables.parameters()).device
        self.loss_scale = torch.full((), INITIAL_LOSS_SCALE if scales_loss else 1.0, device=device)
        self._growth_tracker = torch.zeros((), dtype=torch.int32, device=device)
        self.gradient_norm = torch.zeros((), device=device)
        # torch's update reads the groups' rates on the device, so a CUDA graph can replay it. apex needs floats.
        self.is_capturable = not self._is_apex
        self._learning_rates = torch.zeros(len(self._groups), device=device)
        if self.is_capturable:
            for group, learning_rate in zip(self._groups, self._learning_rates, strict=True):
                group["lr"] = learning_rate

    def prepare_step(self, lr: float, frozen_prompt: str | None) -> None:
        """Sets the next step's learning rate, and the name of the prompt that it must not update."""
        learning_rates = [lr * group["lr_scale"] for group in self._groups]
        if self.is_capturable:
            upload_values(learning_rates, out=self._learning_rates)
        else:
            for group, learning_rate in zip(self._groups, learning_rates, strict=True):
                group["lr"] = learning_rate
        for group in self._groups:
            group["is_frozen"] = frozen_prompt is not None and group["prompt_name"] == frozen_prompt

    def list_state(self) -> list[Tensor]:
        """Returns every tensor that a step overwrites."""
        moments = [tensor for state in self.torch_optimizer.state.values() for tensor in state.values()]
        return [*self._parameter_names, *moments, self.loss_scale, self._growth_tracker, self.gradient_norm]

    def _set_capturable_flag(self, *_hook_arguments: Any) -> None:
        """torch's fused AdamW raises in a capture without this flag, and warns about any other step with it."""
        is_capturing = self.loss_scale.is_cuda and torch.cuda.is_current_stream_capturing()
        for group in self._groups:
            group["capturable"] = is_capturing

    def _filter_gradients(self, *_hook_arguments: Any) -> None:
        """Updates `gradient_norm` and `loss_scale`, and removes the gradients that must not be applied."""
        active_parameters = [
            parameter for group in self._groups if not group["is_frozen"] for parameter in group["params"]
        ]
        gradients = [parameter.grad for parameter in active_parameters if parameter.grad is not None]
        self.gradient_norm.copy_(nn.utils.get_total_norm(gradients))
        has_overflow = (~self.gradient_norm.isfinite()).float()
        # Like GradScaler, this uses two private APIs. tests/test_private_apis.py checks both.
        if self._scales_loss:
            torch._amp_update_scale_(
                self.loss_scale, self._growth_tracker, has_overflow, GROWTH_FACTOR, BACKOFF_FACTOR, GROWTH_INTERVAL
            )
        self.torch_optimizer.found_inf = has_overflow
        # torch's fused AdamW reads `found_inf` on the device. apex does not, so the host must wait for the value.
        skips_all_groups = self._is_apex and bool(has_overflow)
        # With a zero gradient or learning rate, a prompt would still decay or its Adam state would change. The groups
        # stay in `param_groups`, because apex pairs them by position with an internal list.
        self._skipped_groups = [group for group in self._groups if skips_all_groups or group["is_frozen"]]
        for group in self._skipped_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _restore_skipped_step_counts(self, *_hook_arguments: Any) -> None:
        """apex increments the step count of every group, even of one without gradients."""
        if self._is_apex:
            for group in self._skipped_groups:
                group["step"] -= 1

    def export_state(self) -> dict[str, Tensor]:
        """Returns CPU copies of the loss scale's state and of `<parameter>/exp_avg`, `/exp_avg_sq` and `/step`.

        A parameter that has never been updated has no entries.
        """
        tensors = {"loss_scale": self.loss_scale, "good_steps": self._growth_tracker}
        for group in self._groups:
            for parameter in group["params"]:
                state = dict(self.torch_optimizer.state.get(parameter, {}))
                if state and self._is_apex:  # apex keeps the step count in the group.
                    state["step"] = torch.tensor(float(group.get("step", 0)))
                for key, value in state.items():
                    tensors[f"{self._parameter_names[parameter]}/{key}"] = value
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Restores the result of `export_state`, which may come from either implementation."""
        self.loss_scale.copy_(tensors["loss_scale"])
        self._growth_tracker.copy_(tensors["good_steps"])
        for group in self._groups:
            for parameter in group["params"]:
                name = self._parameter_names[parameter]
                if f"{name}/step" not in tensors:
                    continue
                state = {key: tensors[f"{name}/{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
                if self._is_apex:
                    group["step"] = int(state.pop("step"))
                self.torch_optimizer.state[parameter] = {
                    key: value.to(parameter.device, copy=True) for key, value in state.items()
                }
