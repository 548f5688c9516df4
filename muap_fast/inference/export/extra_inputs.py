"""Converts a sample's feature cells and further images to an export's inputs. predict.py contains this module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from muap_fast.data.features.encoding import encode_features, load_feature_columns
from muap_fast.data.features.values import read_feature_cell
from muap_fast.modalities.modality import EXTRA_IMAGES, FEATURES


class ExtraPreprocessor:
    """`schema` is the entry `extras` of predict.json, and `missing_pixels` stands in for a missing image.

    `read_pixels` takes an image's name in error messages and the image, and returns None for a missing one.
    """

    def __init__(
        self,
        schema: Mapping[str, Any],
        read_pixels: Callable[[str, Any], np.ndarray | None],
        missing_pixels: np.ndarray,
    ) -> None:
        self._feature_columns = load_feature_columns(schema.get("feature_columns", ()))
        self._read_pixels = read_pixels
        self._missing_pixels = missing_pixels
        self.feature_names = tuple(column.name for column in self._feature_columns)
        self.image_columns = tuple(schema.get("image_columns", ()))
        self.column_names = self.feature_names + self.image_columns

    def _read_features(self, index: int, values: Sequence[Any]) -> list[Any]:
        cells = []
        for column, value in zip(self._feature_columns, values, strict=True):
            try:
                cells.append(read_feature_cell(value))
            except TypeError as error:
                raise ValueError(f"columns[{column.name!r}][{index}]: {error}") from None
            if errors := column.find_errors(cells[-1:]):
                raise ValueError(f"sample {index}: {errors[0]}")
        return cells

    def prepare_inputs(self, index: int, values: Sequence[Any]) -> tuple[dict[str, np.ndarray], dict[int, bool]]:
        """Converts the sample at `index`, which has one of `values` for each of `column_names`.

        Returns its inputs for `stack_inputs`, and for each extra modality's bit whether the sample has that modality.
        """
        inputs = {}
        presence_by_bit = {}
        feature_count = len(self._feature_columns)
        if feature_count:
            cells = self._read_features(index, values[:feature_count])
            inputs["features"] = np.array(cells, object)
            presence_by_bit[FEATURES.bit] = cells.count(None) < feature_count
        images = []
        for modality, name, image in zip(EXTRA_IMAGES, self.image_columns, values[feature_count:], strict=False):
            pixels = self._read_pixels(f"columns[{name!r}][{index}]", image)
            images.append(self._missing_pixels if pixels is None else pixels)
            presence_by_bit[modality.bit] = pixels is not None
        if images:
            inputs["extra_pixels"] = np.stack(images)
        return inputs, presence_by_bit

    def stack_inputs(self, sample_inputs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Returns the model's inputs by name, for a batch of results of `prepare_inputs`."""
        inputs = {name: np.stack([sample[name] for sample in sample_inputs]) for name in sample_inputs[0]}
        if self._feature_columns:
            inputs["features"] = encode_features(self._feature_columns, inputs["features"].T.tolist())
        return inputs
