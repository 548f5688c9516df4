"""One optimizer step under DeepSpeed, which owns the float32 trainables and never sees the backbone.

DeepSpeed's accumulation count is fixed, but under a token budget each step and rank has a different number of
micro-batches, possibly zero. So their gradients are summed here, and DeepSpeed averages over the ranks once and steps.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muap_fast.engine.cuda_graphs import StaticGraphCache
from muap_fast.engine.executor import Executor
from muap_fast.model.parameters import EncoderParameters
from muap_fast.model.trainables import Trainables
from muap_fast.runtime.distributed import DistributedContext
from muap_fast.runtime.heap import retain_freed_memory
from muap_fast.runtime.tensor_lists import add_tensors
from muap_fast.runtime.tracing import trace_range
from muap_fast.training.step.deepspeed_engine import start_deepspeed_engine
from muap_fast.training.step.loader import StepBatch
from muap_fast.training.step.method_pass import MethodPass, StaticMethodPass
from muap_fast.training.step.optimizer import Optimizer
from muap_fast.training.step.schedule import Phase

REDUCED_STAT_COUNT = 4  # The number of leading fields of `StepStats` that are averaged over the ranks.


class StepStats(NamedTuple):
    """The statistics of one step, which are identical on every rank."""

    task_loss: float
    kl: float
    method_loss: float
    stop_votes: float  # The fraction of ranks that have received a request to stop.
    gradient_norm: float
    loss_scale: float


class _ExchangedParameters(nn.Module):
    """The module that DeepSpeed wraps."""

    def __init__(self, trainables: Trainables, device: torch.device) -> None:
        super().__init__()
        self.trainables = trainables
        # This parameter is never trained. Its gradient carries the leading fields of `StepStats`, so that they reach
        # all ranks together with the real gradients, in the step's only all-reduce.
        self.step_stats = nn.Parameter(torch.zeros(REDUCED_STAT_COUNT, device=device))


class TrainStep:
    """Holds the DeepSpeed engine until `close` is called."""

    def __init__(self, executor: Executor, optimizer: Optimizer, distributed: DistributedContext) -> None:
        model = executor.model
        device = model.device_config.device
        self._optimizer = optimizer
        self._world_size = distributed.world_size
        self._zero = torch.zeros((), device=device)
        self._stop_votes = torch.tensor([[0.0], [1.0]], device=device).unbind()  # by whether a stop is requested
        is_static = model.method_caller.is_static and executor.packer.max_graph_tokens
        method_pass_class = StaticMethodPass if is_static else MethodPass
        self._method_pass = method_pass_class(executor, distributed.world_size, optimizer.loss_scale)
        self._update_graphs = StaticGraphCache(device)
        self._module = _ExchangedParameters(model.trainables, device)
        self._exit_stack = ExitStack()
        self._engine = self._exit_stack.enter_context(start_deepspeed_engine(self._module, optimizer.torch_optimizer))
        self._exit_stack.callback(self._module.zero_grad)
        if not model.device_config.on_gpu:
            self._exit_stack.enter_context(retain_freed_memory())

    def step(self, batch: StepBatch, phase: Phase, lr: float, stop_requested: bool = False) -> Tensor:
        """Queues the step without waiting for the device, and returns its `StepStats` as a device tensor."""
        optimizer = self._optimizer
        with trace_range(f"{phase.name} step"):
            with trace_range("prompts"):
                parameters, grad_scale = self._method_pass.compute_parameters(batch, phase)
            sums = self._accumulate_micro_batches(batch, parameters, grad_scale)
            with trace_range("prompts backward and exchange"):
                losses = self._method_pass.write_gradients(batch, phase, sums)
                reduced_stats = torch.cat([losses, self._stop_votes[stop_requested]])
                if self._world_size > 1:
                    self._module.step_stats.grad = reduced_stats
                    self._engine.allreduce_gradients()
            with trace_range("optimizer"):
                optimizer.prepare_step(lr, phase.frozen_prompt)
                self._update_trainables(phase)
        return torch.cat([reduced_stats, optimizer.gradient_norm[None], optimizer.loss_scale[None]])

    def _accumulate_micro_batches(
        self, batch: StepBatch, parameters: EncoderParameters, grad_scale: Tensor
    ) -> Sequence[Tensor]:
        """Returns the sums of the task loss, the per-sample method loss and each gradient."""
        sums: Sequence[Tensor] = []
        for compute_gradients in batch.micro_batches:
            task_loss, method_loss, gradients = compute_gradients(parameters, grad_scale)
            terms = [task_loss, self._zero if method_loss is None else method_loss, *gradients]
            sums = add_tensors(sums, terms) if sums else terms
        if not sums:  # This rank has no samples in this step.
            sums = [self._zero, self._zero, *map(torch.zeros_like, self._method_pass.list_gradient_targets(parameters))]
        return sums

    def _update_trainables(self, phase: Phase) -> None:
        method_pass = self._method_pass
        if not (isinstance(method_pass, StaticMethodPass) and self._optimizer.is_capturable):
            self._engine.step()
            return

        def run_update() -> Sequence[Tensor]:
            method_pass.attach_gradients()  # A capture runs this twice, and DeepSpeed's step sets each `grad` to None.
            self._engine.step()
            return ()

        self._update_graphs(phase.frozen_prompt, run_update, get_state=self._optimizer.list_state)

    def close(self) -> None:
        self._exit_stack.close()
