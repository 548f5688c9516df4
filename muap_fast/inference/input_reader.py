"""Reads the samples that a `Predictor` is given, as its adapter's training data was read."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from muap_fast.artifacts.adapter import Adapter
from muap_fast.config.data import TableOptions
from muap_fast.data.readers.formats.memory import is_in_memory_data
from muap_fast.data.readers.layouts.discovery import read_rows_to_predict
from muap_fast.data.readers.rows import Row
from muap_fast.data.readers.tables import TableReader
from muap_fast.data.untrained_modalities import get_untrained_modality
from muap_fast.embedding.region_embedding import Embedding, create_embedding
from muap_fast.embedding.stream import Chunks, InputFilter, stream_table, stream_values
from muap_fast.errors import ConfigError
from muap_fast.inference.reading_defaults import get_reading_defaults

CHUNK_SIZE = 1024  # This many samples pass through each stage together: reading, embedding and the model.


class InputReader:
    """`embedding` embeds images with `decoder`. An argument `overrides` has the settings that replace the adapter's."""

    def __init__(self, adapter: Adapter, embedding: Embedding, decoder: str, min_peak_value: int) -> None:
        self._adapter = adapter
        self._embedding = embedding
        self._decoder = decoder
        self._min_peak_value = min_peak_value
        untrained_modality = get_untrained_modality(adapter.modalities)
        self._input_filter = InputFilter(untrained_modality, adapter.placeholder_images, adapter.extra_schema)
        # The column names of the training data, by role. A table without them may use the default names.
        names = {role: adapter.data.get(f"{role}_column") for role in ("id", "image", "text")}
        self._preferred_columns = {role: name for role, name in names.items() if name}

    def _resolve_options(self, overrides: dict[str, Any]) -> tuple[TableOptions, Embedding]:
        """Returns the reader settings and their image embedding."""
        adapter = self._adapter
        recorded_settings = adapter.data
        # An empty column name turns the column off.
        disabled_columns = {name: "" for name in ("image_column", "text_column") if recorded_settings.get(name) == ""}
        if self._input_filter.untrained:
            disabled_columns[f"{self._input_filter.untrained}_column"] = ""
        defaults = {name: value for name, value in recorded_settings.items() if not name.endswith("_column")}
        changes = {"decoder": self._decoder} | disabled_columns | overrides
        changes |= adapter.extra_schema.resolve_column_settings(recorded_settings.get("image_column"), overrides)
        options = TableOptions.from_known_settings(defaults).replace(**changes)
        if options.decoder == self._decoder and not options.region_features:
            return options, self._embedding
        return options, create_embedding(self._embedding.embedder, adapter.options, options, self._min_peak_value)

    @cached_property
    def _default_options(self) -> tuple[TableOptions, Embedding]:
        """Validating the settings again would take an eighth of the host's time for one sample."""
        return self._resolve_options({})

    def stream_table(self, data: Any, overrides: dict[str, Any], with_digests: bool = False) -> Chunks:
        options, embedding = self._resolve_options(overrides)

        def read_rows(image_dir: str | None) -> Iterable[Row]:
            reader = TableReader(options.replace(image_dir=image_dir), preferred_columns=self._preferred_columns)
            return read_rows_to_predict(data, reader)

        options = options.replace(**get_reading_defaults(self._adapter, overrides | {"data": data}, read_rows))
        return stream_table(
            data, options, embedding, CHUNK_SIZE, self._preferred_columns, self._input_filter, with_digests
        )

    def stream_arguments(
        self,
        texts: Any,
        images: Sequence[Any] | None,
        columns: Any,
        data: Any,
        overrides: dict[str, Any],
        with_digests: bool = False,
    ) -> tuple[Chunks, bool]:
        """Returns the samples in the arguments of `Predictor.predict`, and whether they are worth prefetching."""
        if data is None and images is None and is_in_memory_data(texts):
            texts, data = None, texts
        if data is not None:
            if not (texts is None and images is None and columns is None):
                raise ConfigError("give either data, or texts and images")
            return self.stream_table(data, overrides, with_digests), True
        options, embedding = self._resolve_options(overrides) if overrides else self._default_options
        chunks = stream_values(texts, images, options, embedding, CHUNK_SIZE, self._input_filter, columns, with_digests)
        return chunks, images is not None and len(images) > CHUNK_SIZE
