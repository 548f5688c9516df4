"""Detection and removal of placeholder ("no photo") images."""

import numpy as np
import pytest
from PIL import Image

from muap_fast.data.placeholder_images import find_placeholder_images
from muap_fast.embedding.placeholders import mask_placeholder_images, remove_placeholder_images
from muap_fast.errors import DataError
from muap_fast.modalities.modality import IMAGE
from tests.support.data_builders import (
    encode_image,
    load_test_dataset,
    make_solid_image,
    write_csv,
    write_file,
    write_split,
)
from tests.support.sample_images import COPY_FUNCTIONS, make_icon, make_natural_image

PLACEHOLDER_FILE = encode_image(make_icon(0))
PLACEHOLDER_COPIES = [encode(make_icon(0)) for encode in COPY_FUNCTIONS.values()]


def make_natural_files(count, repeat_count=1):
    return [encode_image(make_natural_image(index)) for index in range(count)] * repeat_count


def load_files(directory, files, labels=None, textless_count=0):
    rows = [["image", "text", "label"]]
    for index, content in enumerate(files):
        text = "" if index < textless_count else f"text {index}"
        rows.append([write_file(directory / f"{index}.png", content).name, text, (labels or "ab" * len(files))[index]])
    return load_test_dataset(write_csv(directory / "train.csv", rows))[0]


def count_missing_images(dataset, repeated_image="auto", on_bad_rows="stop"):
    placeholders = find_placeholder_images(dataset, repeated_image)
    train = remove_placeholder_images(dataset, placeholders, on_bad_rows)[0].splits["train"]
    is_missing = IMAGE.is_missing(train.missing_mask)
    assert (is_missing == (train.image_indices < 0)).all() and (is_missing == (train.hashes.images == 0)).all()
    return is_missing.sum()


@pytest.mark.parametrize(
    ("placeholder_files", "natural_image_count", "labels"),
    [
        ([PLACEHOLDER_FILE] * 30, 20, None),
        ([PLACEHOLDER_FILE] * 30, 20, "a" * 30 + "b" * 20),
        (PLACEHOLDER_COPIES * 8, 20, None),
        ([make_solid_image(200)] * 15 + [make_solid_image(200, (40, 30))] * 15, 20, None),
        ([PLACEHOLDER_FILE] * 14, 30, None),
        ([PLACEHOLDER_FILE] * 20 + [make_solid_image(9)] * 16, 20, None),
        ([PLACEHOLDER_FILE] * 7, 3, None),
        ([PLACEHOLDER_FILE] * 20, 0, None),
    ],
    ids=["most rows", "one label", "copies", "blank", "a third", "two placeholders", "small table", "all rows"],
)
def test_placeholder_image_counts_as_missing(tmp_path, placeholder_files, natural_image_count, labels):
    dataset = load_files(tmp_path, placeholder_files + make_natural_files(natural_image_count), labels)
    assert count_missing_images(dataset) == len(placeholder_files)
    assert count_missing_images(dataset, "keep") == 0


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (make_natural_files(4, 15), "a" * 30 + "b" * 30),
        ([make_solid_image(0)] * 45 + [make_solid_image(200)] * 5, "a" * 45 + "b" * 5),
        ([PLACEHOLDER_FILE] * 14 + make_natural_files(30), "a" * 14 + "ab" * 15),
        ([PLACEHOLDER_FILE] * 5 + make_natural_files(45), None),
    ],
    ids=["questions", "two colors", "one class", "a few rows"],
)
def test_real_repeated_images_are_kept(tmp_path, files, labels):
    assert count_missing_images(load_files(tmp_path, files, labels)) == 0


@pytest.mark.parametrize(
    "files",
    [
        [PLACEHOLDER_FILE] * 40 + make_natural_files(3, 10),
        [encode_image(make_icon(0), "JPEG", quality=quality) for quality in range(50, 90)] + make_natural_files(10),
    ],
    ids=["others repeat too", "all copies differ"],
)
def test_ambiguous_image_raises_unless_repeated_image_is_set(tmp_path, files):
    dataset = load_files(tmp_path, files)
    with pytest.raises(DataError, match=r"40 of the \d+ train samples show one image.*--repeated-image missing"):
        count_missing_images(dataset)
    assert [count_missing_images(dataset, choice) for choice in ("missing", "keep")] == [40, 0]


def test_placeholder_without_text_is_bad_row(tmp_path):
    dataset = load_files(tmp_path, [PLACEHOLDER_FILE] * 30 + make_natural_files(10), textless_count=2)
    with pytest.raises(DataError, match=r"(?s)2 bad rows.*line 2: no text.*--repeated-image keep"):
        count_missing_images(dataset)
    assert count_missing_images(dataset, on_bad_rows="skip") == 28


def test_adapter_placeholder_is_recognized_in_other_data(tmp_path):
    known = find_placeholder_images(
        load_files(tmp_path / "train", [PLACEHOLDER_FILE] * 30 + make_natural_files(10)), "auto"
    )
    dataset = load_files(
        tmp_path / "other",
        [PLACEHOLDER_FILE, PLACEHOLDER_COPIES[1], encode_image(make_icon(1)), *make_natural_files(3)],
    )
    scored, _ = remove_placeholder_images(dataset, find_placeholder_images(dataset, "auto", known), "stop")
    for split in (scored.splits["train"], mask_placeholder_images(dataset.splits["train"], known)):
        assert np.flatnonzero(IMAGE.is_missing(split.missing_mask)).tolist() == [0, 1]


def test_repeated_image_in_small_test_split_is_kept(tmp_path):
    write_split(tmp_path, "train", make_natural_files(20), [f"text {index}" for index in range(20)])
    write_split(
        tmp_path, "test", [encode_image(make_natural_image(index)) for index in [30] * 7 + [31, 32, 33]], "abcdefghij"
    )
    assert find_placeholder_images(load_test_dataset(tmp_path)[0], "auto") == []


def test_uniform_16_bit_images_with_one_signature_are_kept(tmp_path):
    files = [encode_image(Image.fromarray(np.full((16, 16), value, np.uint16))) for value in (1000, 4000)]
    assert count_missing_images(load_files(tmp_path, files * 10)) == 0
