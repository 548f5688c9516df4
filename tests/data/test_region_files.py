"""The mapping from images to .npy files, and the validation of those files."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

from muap_fast.data.region_files import MAX_REGIONS, RegionFiles, read_regions
from muap_fast.errors import DataError
from muap_fast.modalities.image.sources import BadImageError
from tests.support.data_builders import write_file


def serialize_array(array, save=np.save):
    buffer = io.BytesIO()
    save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("image", "file"),
    [
        ("/data/img/1.png", "1.npy"),
        ("/data/train/2.JPG", "train/2.npy"),
        ("/data/train/pie/2.jpg", "train/pie/2.npy"),
        ("/data/test/pie/2.jpg", "pie/2.npy"),
        ("/data/train/../2.jpg", "2.npy"),
        ("1", "1.npy"),
        ("1.npy", "1.npy"),
        ("1.5", "1.5.npy"),
        ("https://example.org/1.5.jpeg", "1.5.npy"),
    ],
)
def test_image_maps_to_file_with_longest_common_path_suffix(tmp_path, image, file):
    for name in ("1", "1_info", "1.5", "2", "train/2", "pie/2", "train/pie/2"):
        write_file(tmp_path / f"{name}.npy", b"")
    assert RegionFiles(str(tmp_path))([image, None, image]) == [str(tmp_path / file), None, str(tmp_path / file)]


@pytest.mark.parametrize("other", ["/data/test/1.jpg", "/data/train/1.png"])
def test_two_images_with_one_file_raise(tmp_path, other):
    write_file(tmp_path / "1.npy", b"")
    files = RegionFiles(str(tmp_path))
    files(["/data/train/1.jpg"])
    with pytest.raises(DataError, match=f"/data/train/1.jpg and {other} would both take"):
        files([other])


@pytest.mark.parametrize("image", ["2.jpg", "x" * 5000, "a\0/b\0.jpg", "/", b"image bytes"], ids=range(5))
def test_image_without_file_raises_when_read(tmp_path, image):
    (source,) = RegionFiles(str(tmp_path))([image])
    with pytest.raises(BadImageError, match="region features not found"):
        read_regions(source, 4)


VALID_FILE = serialize_array(np.ones((3, 4), np.float32))
INVALID_FILES = {
    "empty": (b"", "corrupt"),
    "truncated": (VALID_FILE[:-1], "corrupt"),
    "header": (VALID_FILE.replace(b"(3, 4)", b"(3, 4 "), "corrupt"),
    "huge header": (VALID_FILE.replace(b"(3, 4), }" + b" " * 12, b"(3000000000000, 4), }"), "corrupt"),
    "npz": (serialize_array(np.ones((3, 4)), np.savez), "no .npy file"),
    "width": (serialize_array(np.ones((4, 3))), r"float64 \[4, 3\], and must hold floats \[1 to 2048 regions, 4\]"),
    "integers": (serialize_array(np.ones((3, 4), np.uint8)), "uint8"),
    "no regions": (serialize_array(np.ones((0, 4))), r"\[0, 4\]"),
    "too many": (serialize_array(np.ones((MAX_REGIONS + 1, 4))), r"\[2049, 4\]"),
    "a stack": (serialize_array(np.ones((2, 3, 4))), r"\[2, 3, 4\]"),
    "a scalar": (serialize_array(np.float32(1)), r"float32 \[\]"),
    "infinite": (serialize_array(np.array([[0, 0, 0, np.inf]], np.float16)), "aren't finite"),
    "past float32": (serialize_array(np.full((1, 4), 1e300)), "aren't finite"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_invalid_file_and_its_defect(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(BadImageError, match=f"unusable region features: .*1.npy: .*{message}"):
        read_regions(str(write_file(tmp_path / "1.npy", content)), 4)


@pytest.mark.parametrize("dump", [serialize_array, pickle.dumps])
def test_pickle_is_never_executed(tmp_path, dump):
    class CreatesMarkerFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    file = write_file(tmp_path / "1.npy", dump({"features": CreatesMarkerFile()}))
    with pytest.raises(BadImageError, match="pickled"):
        read_regions(str(file), 4)
    assert not (tmp_path / "marker").exists()
    np.load(file, allow_pickle=True)
    assert (tmp_path / "marker").exists()
