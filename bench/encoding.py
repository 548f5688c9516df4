"""Measures encoding on SigLIP, from JPEG files to both towers' outputs, against transformers with a DataLoader."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, SiglipModel

from bench.baselines.siglip import SiglipPreprocessor
from bench.isolation import use_empty_cache
from bench.job import Job
from bench.parts import DATA_LOADER_BASELINE
from bench.timing import measure_interleaved, record_rates
from bench.workloads import ensure_backbone_directory, ensure_data_directory
from muap_fast.cache.directory import clear_stores
from muap_fast.config.training import TrainOptions
from muap_fast.modalities.modality import IMAGE, MODALITIES, TEXT
from muap_fast.runtime.device_config import DeviceConfig, resolve_device_config
from muap_fast.training.input_loading import load_data, load_inputs
from muap_fast.training.preparation import build_executor
from muap_fast.training.resource_cache import ResourceCache
from muap_fast.training.run_data import RunData

CPU_BATCH_SIZE = 32
GPU_BATCH_SIZE = 128
MAX_ROUND_COUNT = 3


class TransformersEncoder:
    """transformers' SigLIP, fed by a DataLoader."""

    def __init__(self, backbone_directory: Path, device_config: DeviceConfig) -> None:
        self._device_config = device_config
        model: Any = SiglipModel.from_pretrained(backbone_directory, dtype=device_config.dtype)
        self._model = model.to(device_config.device)
        text_length = model.config.text_config.max_position_embeddings
        self._preprocessor = SiglipPreprocessor(backbone_directory, text_length, AutoImageProcessor)

    def _encode_values(self, values: Any, preprocess: Any, tower: Any) -> np.ndarray:
        """Returns the unit-length outputs [values, hidden_size] of `tower`."""
        on_gpu = self._device_config.on_gpu
        batches = DataLoader(
            values,
            GPU_BATCH_SIZE if on_gpu else CPU_BATCH_SIZE,
            collate_fn=preprocess,
            num_workers=torch.get_num_threads() if on_gpu else 0,  # On a CPU the towers use every core.
            pin_memory=on_gpu,
        )
        outputs = [tower(batch.to(self._device_config.device, non_blocking=True)).pooler_output for batch in batches]
        return F.normalize(torch.cat(outputs).float()).cpu().numpy()

    @torch.inference_mode()
    def compute_features(self, data: RunData) -> dict[str, np.ndarray]:
        """Returns, by split, both towers' unit-length outputs as [samples, 2 * hidden_size].

        The tower of a missing modality does not run, and its output is zeros.
        """
        model = self._model
        features_by_split = {}
        for name, split in data.dataset.splits.items():
            features = np.zeros((len(split), len(MODALITIES), model.config.vision_config.hidden_size), np.float32)
            pipelines: Any = (
                (TEXT, split.texts, self._preprocessor.tokenize_texts, model.text_model),
                (IMAGE, split.images, self._preprocessor.load_pixels, model.vision_model),
            )
            for modality, column, preprocess, tower in pipelines:
                sample_indices = np.flatnonzero(modality.is_present(data.get_initial_missing_mask(name)))
                if values := [column[index] for index in sample_indices]:
                    features[sample_indices, modality.index] = self._encode_values(values, preprocess, tower)
            features_by_split[name] = features.reshape(len(split), -1)
        return features_by_split


def measure_encoding(job: Job, row_count: int) -> None:
    """Both sides have their weights loaded. Only the engine also reads the table, checks the data and fills a cache."""
    backbone_directory = ensure_backbone_directory(job, "siglip")
    settings: dict[str, Any] = {
        "data": str(ensure_data_directory(job, "siglip", (row_count,))),
        "backbone": str(backbone_directory),
        "method": "probe",
        "missing": "none",
        "val_fraction": 0.0,
    }
    options = TrainOptions(**settings)
    device_config = resolve_device_config(options.compute)
    baseline = TransformersEncoder(backbone_directory, device_config)
    loaded_resources = ResourceCache()

    def run_engine(_round_index: int) -> float:
        clear_stores()
        resources = ResourceCache()
        resources.backbones = loaded_resources.backbones
        inputs = load_inputs(options, job.directory, device_config, resources)
        executor = build_executor(inputs, device_config)
        samples = inputs.get_samples(executor, "train")
        executor.save_autotune_cache()  # as a run does, for the next one
        return len(samples)

    with use_empty_cache(job):
        data = load_data(options, job.directory, device_config, loaded_resources)
        variants = {"engine": run_engine, DATA_LOADER_BASELINE: lambda _: len(baseline.compute_features(data)["train"])}
        list(measure_interleaved(job, variants, round_count=1))  # warm-up
        for rates in measure_interleaved(job, variants, min(job.size.round_count, MAX_ROUND_COUNT)):
            record_rates(job, rates)
