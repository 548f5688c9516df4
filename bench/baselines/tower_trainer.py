"""The training loop that the baselines of LoRA, MoRA and DCP share."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.trainer import build_optimizer, compare_losses
from bench.workloads import get_batch_indices
from muap_fast.inference.logits import compute_logits
from muap_fast.runtime.transfers import to_device
from muap_fast.training.step.loader import Loader

CACHE_FILL_BATCH_SIZE = 32


class TowerTrainer:
    """Trains the parameters of `module` on the batches of `loader`. A subclass computes the logits."""

    def __init__(self, loader: Loader, module: nn.Module) -> None:
        self._loader = loader
        self._device_config = loader.model.device_config
        self._optimizer = build_optimizer(module)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device_config.device)

    def _enter_autocast(self) -> torch.autocast:
        dtype = self._device_config.dtype
        return torch.autocast(self._device_config.device.type, dtype, enabled=dtype != torch.float32)

    def _compute_logits(self, sample_indices: np.ndarray) -> Tensor:
        raise NotImplementedError

    def _compute_loss(self, sample_indices: np.ndarray) -> Tensor:
        assert self._loader.samples.targets is not None
        targets = self._to_device(self._loader.samples.targets[sample_indices])
        smoothing = self._loader.model.label_smoothing
        return F.cross_entropy(self._compute_logits(sample_indices), targets, label_smoothing=smoothing)

    def compile_all_shapes(self) -> None:
        """Runs each distinct batch forward and backward, without an update."""
        for step_index in range(self._loader.schedule.steps_per_epoch):
            self._compute_loss(get_batch_indices(self._loader, step_index)).backward()
        self._optimizer.zero_grad()

    def step(self, step_index: int) -> Tensor:
        """Runs one optimizer step, and returns its loss without synchronizing with the device."""
        loss = self._compute_loss(get_batch_indices(self._loader, step_index))
        loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = self._loader.schedule.get_lr(step_index)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def run_steps(self, step_indices: range) -> int:
        """Returns the number of samples in those steps."""
        for step_index in step_indices:
            self.step(step_index)
        return sum(len(get_batch_indices(self._loader, step_index)) for step_index in step_indices)

    def compute_loss_error(self) -> float:
        """Like `BaselineTrainer.compute_loss_error`."""
        loader = self._loader
        assert loader.samples.targets is not None
        sample_indices = get_batch_indices(loader, 0)
        targets = torch.from_numpy(loader.samples.targets[sample_indices])
        engine_logits = torch.from_numpy(compute_logits(loader.executor, loader.samples, sample_indices))
        baseline_logits = self._compute_logits(sample_indices).detach().cpu()
        return compare_losses(baseline_logits, engine_logits, targets, self._device_config.precision)
