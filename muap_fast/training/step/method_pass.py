"""Calls the method once per step, and backpropagates from its outputs to the trainables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from muap_fast.engine.cuda_graphs import StaticGraphCache
from muap_fast.engine.executor import Executor
from muap_fast.modalities.modality import Case
from muap_fast.model.methods import Prompts
from muap_fast.model.parameters import EncoderParameters
from muap_fast.runtime.tensor_lists import copy_tensors, divide_tensors
from muap_fast.runtime.transfers import upload_values
from muap_fast.training.step.loader import StepBatch
from muap_fast.training.step.schedule import Phase


class MethodPass:
    """A step calls `compute_parameters`, runs its micro-batches, and calls `write_gradients` with their sums.

    `loss_scale` is the optimizer's, which changes in place.
    """

    def __init__(self, executor: Executor, world_size: int, loss_scale: Tensor) -> None:
        self._executor = executor
        self._model = executor.model
        self._world_size = world_size
        self._loss_scale = loss_scale
        # The weights of the loss terms are on the device, so that a CUDA graph reads each step's values.
        self._weights = loss_scale.new_zeros(2 + len(Case))
        self._sample_weight, self._kl_weight = self._weights[:2]
        self._case_fractions = self._weights[2:]

    def compute_parameters(self, batch: StepBatch, phase: Phase) -> tuple[EncoderParameters, Tensor]:
        """Returns the encoder's parameters, detached, and the `grad_scale` of the step's micro-batches."""
        # After DeepSpeed's average over the ranks, this weight gives the mean over all samples of the step.
        sample_weight = self._world_size / batch.sample_count
        case_fractions = batch.case_counts[: len(Case)] / batch.sample_count
        upload_values([sample_weight, phase.kl_weight, *case_fractions.tolist()], out=self._weights)
        grad_scale, *parameters = self._call_method(batch.step_index)
        return EncoderParameters(*parameters).detach(), grad_scale

    def _compute_grad_scale(self) -> Tensor:
        return self._loss_scale * self._sample_weight

    def _call_method(self, step_index: int) -> Sequence[Tensor]:
        """Returns the `grad_scale` and the `EncoderParameters`."""
        self._parameters, self._prompts = self._executor.call_method(step_index)
        return self._compute_grad_scale(), *self._parameters

    def list_gradient_targets(self, parameters: EncoderParameters) -> list[Tensor]:
        """Returns the tensors that `Gradients.tensors` are the gradients of."""
        return [*parameters, *self._model.trainables.head.parameters(), *self._model.method_caller.batch_parameters]

    def write_gradients(self, batch: StepBatch, phase: Phase, sums: Sequence[Tensor]) -> Tensor:
        """Sets the trainables' `grad`, and returns the step's task loss, KL divergence and method loss as [3].

        `sums` has the fields of `Gradients`, flattened and summed over this rank's micro-batches.
        """
        losses = self._backpropagate(self._parameters, self._prompts, bool(phase.kl_weight), sums)
        del self._parameters, self._prompts
        if self._model.method_caller.is_static:  # Its result must not depend on whether graphs are used.
            for parameter in self._model.trainables.parameters():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        return losses

    def _average_over_cases(self, values: Tensor | None) -> Tensor:
        """Returns the mean of `values` [cases], weighted by the number of samples that the step has in each case."""
        return self._weights.new_zeros(()) if values is None else (values * self._case_fractions).sum()

    def _backpropagate(
        self, parameters: EncoderParameters, prompts: Prompts, has_kl: bool, sums: Sequence[Tensor]
    ) -> Tensor:
        task_loss_sum, method_loss_sum, *gradients = sums
        if self._model.device_config.precision == "fp16":
            gradients = divide_tensors(gradients, self._loss_scale)
        kl = self._average_over_cases(prompts.divergence)
        case_loss = self._average_over_cases(prompts.loss)
        pairs = [*zip(self.list_gradient_targets(parameters), gradients, strict=True)]
        pairs.append((case_loss, torch.ones_like(case_loss)))
        if has_kl:
            pairs.append((kl, self._kl_weight))
        pairs = [(target, gradient) for target, gradient in pairs if target.requires_grad]
        torch.autograd.backward([target for target, _ in pairs], [gradient for _, gradient in pairs])
        method_loss = case_loss + method_loss_sum * self._sample_weight
        return torch.stack([task_loss_sum * self._sample_weight, kl, method_loss]).detach()


class _FunctionModule(nn.Module):
    """Exposes `function`, which reads the parameters of `module`, as the `forward` that `functional_call` runs."""

    def __init__(self, module: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.module = module
        self._function = function

    def forward(self) -> Any:
        return self._function()


class StaticMethodPass(MethodPass):
    """Replays the forward and the backward pass of a static method as CUDA graphs, which read the trainables in place.

    Each `grad` is the same tensor in every step, so that the optimizer's update can be a graph too.
    """

    def __init__(self, executor: Executor, world_size: int, loss_scale: Tensor) -> None:
        super().__init__(executor, world_size, loss_scale)
        self._graphs = StaticGraphCache(loss_scale.device)
        parameters = [parameter for parameter in self._model.trainables.parameters() if parameter.requires_grad]
        self._gradients = {parameter: torch.zeros_like(parameter) for parameter in parameters}

    @torch.no_grad()
    def _run_forward(self) -> Sequence[Tensor]:
        parameters, _ = self._model.method_caller.call_method(self._executor.dispatcher)
        return self._compute_grad_scale(), *parameters.detach()

    def _call_method(self, step_index: int) -> Sequence[Tensor]:
        with self._model.method_caller.enter_mode(step_index):
            return self._graphs("forward", self._run_forward)

    @torch.enable_grad()
    def _run_backward(self, has_kl: bool, *sums: Tensor) -> Sequence[Tensor]:
        """Repeats the forward pass, so that the graphs share no activation."""

        def backpropagate() -> Tensor:
            return self._backpropagate(*self._model.method_caller.call_method(self._executor.dispatcher), has_kl, sums)

        # The parameters are detached, because their own autograd nodes belong to a stream that is not capturing.
        module = _FunctionModule(self._model.trainables, backpropagate)
        leaves = {
            name: parameter.detach().requires_grad_()
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        losses = torch.func.functional_call(module, leaves)
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves.values()]
        copy_tensors(list(self._gradients.values()), gradients)
        return [losses]

    def write_gradients(self, batch: StepBatch, phase: Phase, sums: Sequence[Tensor]) -> Tensor:
        has_kl = bool(phase.kl_weight)
        function = partial(self._run_backward, has_kl)
        with self._model.method_caller.enter_mode(batch.step_index):
            (losses,) = self._graphs(("backward", has_kl), function, *sums, get_state=self._gradients.values)
        self.attach_gradients()
        return losses

    def attach_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
