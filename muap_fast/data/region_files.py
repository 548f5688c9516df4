"""Locates and validates an object detector's region features, which are stored in one .npy file for each image."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath

import numpy as np

from muap_fast.data.readers.file_names import IMAGE_SUFFIXES
from muap_fast.errors import ConfigError, DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.modalities.image.sources import BadImageError, ImageSource, MemoryImage, make_bad_image_error

MAX_REGIONS = 2048  # Detectors keep 10 to 100 regions, and the cost of attention is quadratic in their number.


def _raise_not_found(detail: str) -> bytes:
    raise BadImageError(Cause(CauseKind.REGION_FEATURES_NOT_FOUND, detail))


class RegionFiles:
    """Maps image paths to feature files in `directory`, without opening the images.

    The image a/b/1.jpg maps to the first of a/b/1.npy, b/1.npy and 1.npy that exists.
    """

    def __init__(self, directory: str) -> None:
        self._root = Path(os.path.realpath(os.path.expanduser(directory)))  # noqa: PTH111 (Path.expanduser may raise)
        if not os.path.isdir(self._root):  # noqa: PTH112 (Path.is_dir raises if the name is too long)
            raise ConfigError(f"--region-features {directory} is not a directory of .npy files")
        self._search_paths: dict[PurePath, list[Path]] = {}  # by image directory
        self._image_by_file: dict[str, str] = {}

    def _get_search_path(self, image_directory: PurePath) -> list[Path]:
        """Returns the existing subdirectories of the root that are named by a suffix of `image_directory`."""
        if image_directory not in self._search_paths:
            components = image_directory.parts[1:]
            candidates = (self._root.joinpath(*components[start:]) for start in range(len(components) + 1))
            self._search_paths[image_directory] = list(filter(os.path.isdir, candidates))
        return self._search_paths[image_directory]

    def _locate_file(self, image: ImageSource) -> ImageSource:
        if not isinstance(image, str):
            return MemoryImage(partial(_raise_not_found, "the image has no file name to go by"))
        image_path = PurePath(os.path.abspath(image))  # noqa: PTH100 (Path.absolute keeps "..")
        has_known_suffix = image_path.suffix.lower() in (*IMAGE_SUFFIXES, ".npy")
        file_name = f"{image_path.stem if has_known_suffix else image_path.name}.npy"
        candidates = (f"{directory}/{file_name}" for directory in self._get_search_path(image_path.parent))
        file = next(filter(os.path.lexists, candidates), None)
        if file is None:
            return MemoryImage(partial(_raise_not_found, f"{self._root}/{file_name}"))
        first_image = self._image_by_file.setdefault(file, str(image_path))
        if first_image != str(image_path):
            raise DataError(
                f"{first_image} and {image_path} would both take their regions from {file}: give --region-features "
                "the images' subdirectories, or the images different names"
            )
        return file

    def __call__(self, images: Sequence[ImageSource | None]) -> list[ImageSource | None]:
        """Returns each image's feature file, or a source that raises when it is read and so results in a bad row."""
        return [None if image is None else self._locate_file(image) for image in images]


def read_regions(file: ImageSource, feature_size: int) -> np.ndarray:
    """Returns float32 [regions, feature_size] from `file`, which is a result of `RegionFiles`."""
    if isinstance(file, MemoryImage):
        file.read()  # This raises the reason why there is no file.
    assert isinstance(file, str)
    make_error = partial(make_bad_image_error, file, CauseKind.UNUSABLE_REGION_FEATURES)
    try:
        # A memory map never unpickles, and does not allocate the size that a corrupt header claims.
        stored = np.lib.format.open_memmap(file, mode="r")
    except Exception as error:  # NumPy's header parser raises many exception types.
        raise make_error(getattr(error, "strerror", None) or "it is corrupt, pickled or no .npy file") from None
    has_batch_axis = stored.ndim == 3 and len(stored) == 1
    shape = stored.shape[1:] if has_batch_axis else stored.shape
    if stored.dtype.kind != "f" or shape[1:] != (feature_size,) or not 1 <= shape[0] <= MAX_REGIONS:
        expected = f"floats [1 to {MAX_REGIONS} regions, {feature_size}]"
        raise make_error(f"it holds {stored.dtype} {list(stored.shape)}, and must hold {expected}")
    with np.errstate(over="ignore"):
        regions = np.array(stored, np.float32, order="C").reshape(shape)
    if not np.isfinite(regions).all():
        raise make_error("it has values that aren't finite in float32")
    return regions
