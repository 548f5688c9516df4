"""Measures the training steps of MoRA and DCP on SigLIP, against the plain models that their tests compare with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.baselines.mora_and_dcp import BASELINE_ADAPTERS
from bench.baselines.siglip import SiglipPreprocessor
from bench.baselines.tower_trainer import CACHE_FILL_BATCH_SIZE, TowerTrainer
from bench.job import Job
from bench.tower_steps import compare_steps
from bench.workloads import build_loader, ensure_data_directory
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.pretrained import read_pretrained
from muap_fast.modalities.modality import IMAGE, TEXT
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.step.loader import Loader

WHITE_PIXEL = 1.0  # after SigLIP's normalization


def build_adapter_loader(job: Job, method: str, **overrides: Any) -> Loader:
    """The method has its default sizes, and the data set has `batch_count` batches."""
    batch_size = job.size.siglip_batch_size
    data = ensure_data_directory(job, "siglip", (batch_size * job.size.batch_count,))
    settings = {"method": method, "batch_size": batch_size, "data": str(data)}
    settings |= {"prompt_length": None, "prompt_layers": job.size.prompt_layers, "first_prompt_layer": None}
    if method in BASELINE_ADAPTERS:
        settings["start_from_probe"] = False  # The baselines have the authors' head.
    return build_loader(job, ResourceCache(), "siglip", **settings | overrides)


class AdapterTrainer(TowerTrainer):
    """Trains a copy of the engine's trainables on the engine's batches, with all inputs already on the device.

    If `name` starts with "cached", those inputs are the outputs of the frozen layers. If it starts with "skipping", a
    tower runs only for the samples that have its modality. Each tower is compiled whole.
    """

    def __init__(self, loader: Loader, name: str, compile_backend: str | None) -> None:
        model = loader.model
        device, dtype = model.device_config.device, model.device_config.dtype
        pretrained = read_pretrained(model.backbone.identity.name, None, BackboneFamily.registry)
        tensors = {key: tensor.clone() for key, tensor in model.trainables.get_adapter_tensors().items()}
        self.adapter = BASELINE_ADAPTERS[model.options.method](
            pretrained.model.to(device, dtype), model.options, tensors
        )
        super().__init__(loader, self.adapter.train())
        self._is_cached = name.startswith("cached")
        self._skips_missing = name.startswith("skipping")

        split, missing_mask = loader.samples.split, loader.samples.missing_mask
        preprocessor = SiglipPreprocessor(pretrained.directory, model.text_embedder.max_length)
        texts = list(loader.samples.iter_texts(np.arange(len(split)), missing_mask))
        pixels = preprocessor.load_pixels(split.images)
        pixels[torch.from_numpy(IMAGE.is_missing(missing_mask))] = WHITE_PIXEL
        self._inputs = {TEXT: preprocessor.tokenize_texts(texts).to(device), IMAGE: pixels.to(device, dtype)}
        if self._is_cached:
            for modality, inputs in self._inputs.items():
                batches = inputs.split(CACHE_FILL_BATCH_SIZE)
                outputs = [self.adapter.run_frozen_layers(modality.name, batch) for batch in batches]
                self._inputs[modality] = torch.cat(outputs)
        self._encode_functions: dict[Any, Any] = {TEXT: self._encode_texts, IMAGE: self._encode_images}
        self._compute_case_prompts: Any = self.adapter.compute_case_prompts
        if compile_backend:
            self._compute_case_prompts = torch.compile(self._compute_case_prompts, backend=compile_backend)
            for modality, function in self._encode_functions.items():
                self._encode_functions[modality] = torch.compile(function, backend=compile_backend, fullgraph=True)

    def _encode_inputs(self, tower_name: str, inputs: Tensor, cases: Tensor, case_prompts: Tensor | None) -> Tensor:
        hidden_states = inputs if self._is_cached else self.adapter.run_frozen_layers(tower_name, inputs)
        return self.adapter.encode_tokens(tower_name, hidden_states, None, cases, case_prompts).float()

    # Separate functions, because dynamo counts recompilations and infers dynamic sizes for each code object.
    def _encode_texts(self, inputs: Tensor, cases: Tensor, case_prompts: Tensor | None) -> Tensor:
        return self._encode_inputs(TEXT.name, inputs, cases, case_prompts)

    def _encode_images(self, inputs: Tensor, cases: Tensor, case_prompts: Tensor | None) -> Tensor:
        return self._encode_inputs(IMAGE.name, inputs, cases, case_prompts)

    def _compute_logits(self, sample_indices: np.ndarray) -> Tensor:
        missing_mask = self._loader.samples.missing_mask[sample_indices]
        case_prompts = self._compute_case_prompts()
        features = []
        for modality, all_inputs in self._inputs.items():
            positions = np.flatnonzero(modality.is_present(missing_mask) | (not self._skips_missing))
            output_size = self._loader.model.backbone.get_tower(modality).output_size
            outputs = torch.zeros(len(sample_indices), output_size, device=self._device_config.device)
            if len(positions):
                inputs = all_inputs[self._to_device(sample_indices[positions])]
                cases = self._to_device(missing_mask[positions].astype(np.int64))
                if self._skips_missing:
                    torch._dynamo.maybe_mark_dynamic(inputs, 0)
                    torch._dynamo.maybe_mark_dynamic(cases, 0)
                with self._enter_autocast():
                    tower_outputs = self._encode_functions[modality](inputs, cases, case_prompts[modality.name])
                outputs[self._to_device(positions)] = tower_outputs
            features.append(outputs)
        return self.adapter.classify_features(features)

    def compute_loss_error(self) -> float:
        """Compares the losses in eval mode, and without compiling that mode."""
        self.adapter.eval()
        with torch.compiler.set_stance("force_eager"):
            error = super().compute_loss_error()
        self.adapter.train()
        return error


def measure_adapter_steps(job: Job, method: str, baselines: Sequence[str]) -> None:
    loader = build_adapter_loader(job, method)
    compare_steps(job, loader, baselines, lambda name, backend: AdapterTrainer(loader, name, backend))
