"""`Predictor`, which `muap_fast.load` returns and `muap predict` runs."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import chain, islice
from threading import Lock
from typing import Any

import numpy as np
import safetensors.torch
import torch

from muap_fast.artifacts.adapter import Adapter, load_adapter
from muap_fast.backbones.loading import BackboneCache
from muap_fast.batching.samples import Samples
from muap_fast.config.data import TableOptions
from muap_fast.config.inference import DecisionOptions, LoadOptions
from muap_fast.config.keywords import use_keywords_in_errors
from muap_fast.data.split import Split
from muap_fast.embedding.images import PreparedImages
from muap_fast.embedding.make_samples import make_samples
from muap_fast.embedding.region_embedding import create_embedding
from muap_fast.embedding.stream import Chunks
from muap_fast.engine.executor import Executor
from muap_fast.engine.prefetch import prefetch_batches
from muap_fast.evaluation.decisions import DecisionRule, PredictionBatch
from muap_fast.inference import sample_embeddings
from muap_fast.inference.adapter_backbone import BackboneLocations, load_adapter_model
from muap_fast.inference.input_reader import InputReader
from muap_fast.inference.logits import QueuedLogits, compute_features
from muap_fast.inference.output_formats import require_parquet_suffix
from muap_fast.inference.prediction_files import select_writer
from muap_fast.inference.predictions import Prediction, apply_decision_options, iter_rows, make_predictions
from muap_fast.runtime.console import Progress, show_progress
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.isolation import isolate_global_state, use_torch_defaults
from muap_fast.storage.outputs import resolve_output_file, write_output


class Predictor:
    """The adapter in the directory or hub repository `run`, on its backbone.

    Threads can share an instance. Its pickle contains the adapter and the location of the backbone.
    """

    def __init__(
        self, run: str | os.PathLike[str], options: LoadOptions, backbones: BackboneCache | None = None
    ) -> None:
        adapter = load_adapter(os.fspath(run))
        locations = BackboneLocations.from_adapter(adapter, options)
        self._build_model(adapter, options, locations, backbones or BackboneCache())

    def _build_model(
        self, adapter: Adapter, options: LoadOptions, locations: BackboneLocations, backbones: BackboneCache
    ) -> None:
        if options.image_bits is None:
            self.min_peak_value = adapter.data.get("min_peak_value", 0)
        else:  # An explicit bit depth turns off the check against the depth of the training images.
            adapter = replace(adapter, options=adapter.options.replace(image_bits=options.image_bits))
            self.min_peak_value = 0
        self.adapter = adapter
        self.decision_rule = adapter.decision_rule
        self.extra_schema = adapter.extra_schema
        self._options = options
        device_config = resolve_device_config(options.compute, options.device)
        with torch.accelerator.device_index(device_config.device.index):
            self.model = load_adapter_model(adapter, locations, backbones, device_config)
            self.executor = Executor(self.model, options.compute, has_fixed_parameters=True)
            self.encoder_parameters = self.executor.compute_parameters()
            table_options = TableOptions(decoder=options.decoder)
            self.embedding = create_embedding(
                self.model.backbone.image_embedder, adapter.options, table_options, self.min_peak_value
            )
            # The cached property is computed here, so that its bits do not depend on which thread reads it first.
            self.embedding.placeholder  # noqa: B018
        self._reader = InputReader(adapter, self.embedding, options.decoder, self.min_peak_value)
        self._lock = Lock()
        self._saved_autotune_count = 0
        self._last_completion_event: torch.cuda.Event | None = None

    def __getstate__(self) -> dict[str, Any]:
        model = self.model
        with self._lock:
            autotune_cache = dict(self.executor.dispatcher.autotune_cache)
        return {
            # Unpickling these classes imports the modules that register a custom method or backbone family.
            "registered_classes": (type(model.trainables.method), type(model.backbone.family)),
            "adapter": replace(self.adapter, tensors={}),
            # These are bytes, because multiprocessing would move tensors into shared memory.
            "tensors": safetensors.torch.save(self.adapter.tensors),
            "options": self._options,
            "locations": BackboneLocations.from_identity(model.backbone.identity),
            # A copy that selects the same kernel implementations gives bit-identical results.
            "autotune_caches": {model.device_config.signature: autotune_cache},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        with isolate_global_state():
            adapter = replace(state["adapter"], tensors=safetensors.torch.load(state["tensors"]))
            self._build_model(adapter, state["options"], state["locations"], BackboneCache())
            autotune_cache = state["autotune_caches"].get(self.model.device_config.signature, {})
            self.executor.dispatcher.autotune_cache.update(autotune_cache)
            # The prompts are recomputed with the implementations that the original selected.
            with self.select_device():
                self.encoder_parameters = self.executor.compute_parameters()

    def __repr__(self) -> str:
        device = str(self.model.device_config.device)
        return f"Predictor(method={self.adapter.options.method!r}, label_count={len(self.labels)}, device={device!r})"

    @property
    def labels(self) -> tuple[str, ...]:
        return self.adapter.labels.names

    def select_device(self) -> AbstractContextManager[Any]:
        """Returns a context in which the model's GPU, if it is on one, is this thread's current device."""
        return torch.accelerator.device_index(self.model.device_config.device.index)

    def _save_autotune_cache(self) -> None:
        """Lets a later process select the same implementations, and so compute the same bits."""
        autotune_cache = self.executor.dispatcher.autotune_cache
        if len(autotune_cache) > self._saved_autotune_count:
            self.executor.save_autotune_cache()
            self._saved_autotune_count = len(autotune_cache)

    def _queue_logits(self, samples: Samples, sample_indices: np.ndarray, progress: Progress | None) -> QueuedLogits:
        # The device is set for each call, because a new thread starts on GPU 0.
        with self._lock, self.select_device():
            if self._last_completion_event is not None:
                self._last_completion_event.wait()  # Callers on other streams share the CUDA graphs' memory.
            features = compute_features(self.executor, self.encoder_parameters, samples, sample_indices, progress)
            queued_logits = QueuedLogits(self.executor, features)
            self._last_completion_event = queued_logits.host_copy.completion_event or self._last_completion_event
            self._save_autotune_cache()
        return queued_logits

    def compute_logits(
        self, samples: Samples, sample_indices: np.ndarray, progress: Progress | None = None
    ) -> np.ndarray:
        """Returns float32 [len(sample_indices), classes]."""
        with use_torch_defaults():
            return self._queue_logits(samples, sample_indices, progress).result()

    def _iter_predictions(
        self,
        chunks: Iterable[tuple[Split, PreparedImages]],
        rule: DecisionRule,
        *,
        prefetch: bool,
        progress: Progress | None = None,
    ) -> Generator[PredictionBatch]:
        """Yields one batch for each of `chunks`. With `prefetch`, a thread prepares every chunk after the first.

        A chunk's rows are yielded after the next chunk is queued, so the device works while the caller consumes them.
        """

        def read_predictions(split: Split, queued_logits: QueuedLogits) -> PredictionBatch:
            return make_predictions(split.ids, split.missing_mask, queued_logits.result(), rule)

        sample_chunks = (make_samples(self.model, split, images) for split, images in chunks)
        # The first chunk may autotune the kernels, and the timings need the device to be otherwise idle.
        first_chunk = islice(sample_chunks, 1)
        later_chunks = prefetch_batches(sample_chunks, self.model.device_config.device) if prefetch else sample_chunks
        pending = None
        with closing(later_chunks):  # Otherwise an error's traceback would keep the prefetching thread alive.
            for samples in chain(first_chunk, later_chunks):
                queued_logits = self._queue_logits(samples, np.arange(len(samples)), progress)
                if pending is not None:
                    yield read_predictions(*pending)
                pending = samples.split, queued_logits
            if pending is not None:
                yield read_predictions(*pending)

    def _resolve_rule(self, options: dict[str, Any]) -> tuple[DecisionRule, dict[str, Any]]:
        """Returns the adapter's rule under the `DecisionOptions` in `options`, and the remaining options."""
        rule = apply_decision_options(self.decision_rule, DecisionOptions.from_known_settings(options))
        return rule, {name: value for name, value in options.items() if name not in DecisionOptions.model_fields}

    @use_keywords_in_errors()
    def predict(
        self,
        texts: Any = None,
        images: Sequence[Any] | None = None,
        *,
        data: Any = None,
        columns: Any = None,
        **options: Any,
    ) -> list[Prediction]:
        """Returns one dict for each sample, with the keys `id`, `prediction`, `case`, `confidence` and `p_<label>`.

        Pass the lists `texts` and `images`, or else a table, as `data` or as the only argument. An image is a path,
        bytes, a file object, a PIL image or an array. None marks a missing text or image, and may replace either
        list. `options` are the settings of `muap predict`, such as `top_k`, `target_precision` and `on_bad_rows`. A
        modality that the adapter was not trained on is ignored. `columns` has the lists' feature columns and further
        images by column name, as a dict of lists or a DataFrame.
        """
        rule, options = self._resolve_rule(options)
        with use_torch_defaults(), self.select_device():
            chunks, prefetch = self._reader.stream_arguments(texts, images, columns, data, options)
            return list(iter_rows(self._iter_predictions(chunks, rule, prefetch=prefetch)))

    @use_keywords_in_errors()
    def predict_file(self, data: Any, output: str | os.PathLike[str], **options: Any) -> int:
        """Streams the predictions for the table `data` to the file `output`, and returns the row count.

        The suffix of `output` selects the format. `options` are the settings of `muap predict`.
        """
        input_path = data if isinstance(data, str | os.PathLike) else ""
        output_path = resolve_output_file(output, input_path, "predict")
        rule, options = self._resolve_rule(options)
        write_batches = select_writer(output, rule, self.adapter.data.get("label_separator", "|"))
        with (
            isolate_global_state(),
            self.select_device(),
            write_output(output_path, "predict") as partial_path,
            show_progress("Predicting", None) as progress,
        ):
            chunks = self._reader.stream_table(data, options)
            batches = self._iter_predictions(chunks, rule, prefetch=True, progress=progress)
            with closing(batches):
                return write_batches(batches, partial_path)

    def _iter_embeddings(
        self, chunks: Chunks, progress: Progress | None = None
    ) -> Generator[sample_embeddings.EmbeddingBatch]:
        for split, images in chunks:
            samples = make_samples(self.model, split, images)
            with self._lock:
                if self._last_completion_event is not None:
                    self._last_completion_event.wait()
                batch = sample_embeddings.compute_embeddings(self.executor, self.encoder_parameters, samples)
                self._save_autotune_cache()
            if progress:
                progress.advance(len(samples))
            yield batch

    @use_keywords_in_errors()
    def embed(
        self,
        texts: Any = None,
        images: Sequence[Any] | None = None,
        *,
        data: Any = None,
        columns: Any = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns the list `id`, and float32 [samples, size] for each feature that the head reads.

        These are `text_embedding` and `image_embedding` on a dual encoder, with rows of NaN for a missing modality.
        The samples are given as for `predict`, and `options` are the settings of `muap embed`.
        """
        with use_torch_defaults(), self.select_device():
            chunks, _ = self._reader.stream_arguments(texts, images, columns, data, options, with_digests=True)
            return sample_embeddings.join_embeddings(self._iter_embeddings(chunks), self.model)

    @use_keywords_in_errors()
    def embed_file(self, data: Any, output: str | os.PathLike[str], **options: Any) -> int:
        """Streams the result of `embed` for the table `data` to the Parquet file `output`. Returns the row count."""
        require_parquet_suffix(output)
        output_path = resolve_output_file(output, data if isinstance(data, str | os.PathLike) else "", "embed")
        with (
            isolate_global_state(),
            self.select_device(),
            write_output(output_path, "embed") as partial_path,
            show_progress("Embedding", None) as progress,
        ):
            batches = self._iter_embeddings(self._reader.stream_table(data, options, with_digests=True), progress)
            return sample_embeddings.write_embeddings(batches, self.model, partial_path)
