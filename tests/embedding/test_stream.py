"""Streams of samples to predict, from tables and from columns of values."""

import io
import threading
from itertools import starmap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from muap_fast.cache.directory import list_stores
from muap_fast.config.data import TableOptions
from muap_fast.embedding.image_embedding import PREFETCH_DEPTH_BY_DEVICE
from muap_fast.embedding.stream import stream_table, stream_values
from muap_fast.errors import DataError
from muap_fast.modalities.image import pillow_pool
from tests.support.data_builders import (
    attach_prepared_images,
    get_red_levels,
    make_fake_embedding,
    make_solid_image,
    write_dataset_directory,
    write_file,
)

pytestmark = pytest.mark.usefixtures("prefetch_mode")


def stream_file(path, chunk_size=2, **settings):
    return starmap(
        attach_prepared_images, stream_table(path, TableOptions(**settings), make_fake_embedding(), chunk_size)
    )


def load_values(texts, images):
    return attach_prepared_images(*next(stream_values(texts, images, TableOptions(), make_fake_embedding(), 1000)))


def test_chunks_keep_the_order_and_use_no_cache(tmp_path):
    chunks = stream_file(write_dataset_directory(tmp_path, 75) / "train.csv", 70)
    assert [get_red_levels(chunk) for chunk in chunks] == [list(range(70)), list(range(70, 75))]
    assert list_stores() == []


def test_parquet_image_bytes_are_decoded(tmp_path):
    pq.write_table(
        pa.table({"image": [make_solid_image(1), None, make_solid_image(3)], "text": [None, "a", "b"]}),
        tmp_path / "a.parquet",
    )
    actual = [(chunk.missing_mask.tolist(), get_red_levels(chunk)) for chunk in stream_file(tmp_path / "a.parquet")]
    assert actual == [([1, 2], [1, 255]), ([0], [3])]


@pytest.fixture
def table_with_bad_rows(tmp_path):
    write_file(tmp_path / "1.png", make_solid_image(1))
    return write_file(tmp_path / "a.csv", "image,text,label\n1.png,a\n,b\ngone.png,c\n,,x\n1.png,\n")


def test_bad_row_raises_when_its_chunk_is_reached(table_with_bad_rows):
    chunks = stream_file(table_with_bad_rows)
    assert next(chunks).ids == ["0", "1"]
    with pytest.raises(DataError, match=r"a.csv, line 4: image not found.*\n.*line 5: neither"):
        next(chunks)


def test_prefetched_error_is_raised_in_order(tmp_path):
    chunks = stream_file(write_file(tmp_path / "a.csv", 'image,text\n,a\n,b\ngone.png,c\n,d\n,"never closed\n'))
    assert next(chunks).ids == ["0", "1"]
    with pytest.raises(DataError, match="line 4: image not found"):
        next(chunks)
    with pytest.raises(DataError, match=r"images\[1\]: broken image"):
        list(stream_values(None, [make_solid_image(1), b"junk", 5], TableOptions(), make_fake_embedding(), 2))


def test_prefetching_is_bounded_and_closing_stops_its_threads():
    class CountingList(list):
        consumed_count = 0

        def __iter__(self):
            for self.consumed_count, image in enumerate(super().__iter__(), 1):
                yield image

    images = CountingList([make_solid_image(1)] * 1000)
    chunks = stream_values(None, images, TableOptions(), make_fake_embedding(), 2)
    next(chunks)
    chunks.close()
    assert images.consumed_count <= 2 * (PREFETCH_DEPTH_BY_DEVICE["cuda"] + 1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stage")]


@pytest.mark.parametrize(
    ("policy", "ids", "expected_message"), [("skip", "014", "2 left out, 0"), ("missing", "0124", "1 left out, 1")]
)
def test_skipping_keeps_row_ids_and_logs_counts(table_with_bad_rows, capsys, policy, ids, expected_message):
    assert [name for chunk in stream_file(table_with_bad_rows, on_bad_rows=policy) for name in chunk.ids] == list(ids)
    assert expected_message in capsys.readouterr().err


def test_values_of_every_supported_type_are_accepted(tmp_path):
    path = write_file(tmp_path / "1.png", make_solid_image(1))
    transparent = Image.new("RGBA", (9, 9), (7, 7, 7, 0))
    with Image.open(path) as unloaded:
        split = load_values(
            ["a", None, " ", "d", "e", "f", "g"],
            [path, str(path), make_solid_image(3), None, unloaded, unloaded, transparent],
        )
    assert (split.missing_mask.tolist(), get_red_levels(split)) == ([0, 1, 1, 2, 0, 0, 0], [1, 1, 3, 255, 1, 1, 255])
    assert transparent.getpixel((0, 0)) == (7, 7, 7, 0)


@pytest.mark.parametrize(
    ("texts", "images", "message"),
    [
        ("ab", [None, None], "texts must be a list"),
        (["a"], [], "1 texts and 0 images"),
        (["a", ""], [None, None], "sample 1 has neither"),
        (["a", 5], [None, None], r"texts\[1\] must be a string"),
        (["a"], [5], r"images\[0\]: unreadable image: give a path"),
        (["a"], [b""], r"images\[0\]: broken image"),
        (["a", "b"], [None, b"junk"], r"images\[1\]: broken image"),
        (["a"], ["no/such.png"], r"images\[0\]: image not found: no/such.png"),
    ],
)
def test_invalid_values_raise(texts, images, message):
    with pytest.raises(DataError, match=message):
        load_values(texts, images)


@pytest.mark.parametrize("image", [5, np.zeros((9, 9, 3)), io.StringIO("text"), {"url": "a"}, [[1, 2]]], ids=type)
def test_image_of_unsupported_type_is_bad_image(monkeypatch, image):
    monkeypatch.setattr(pillow_pool, "IMAGES_BEFORE_WORKERS", 0)  # so that images are sent as in a long stream
    for policy, expected in {"skip": ["1"], "missing": ["0", "1"]}.items():
        (chunk,) = stream_values(
            ["a", "b"], [image, make_solid_image(1)], TableOptions(on_bad_rows=policy), make_fake_embedding(), 2
        )
        assert (chunk[0].ids, get_red_levels(attach_prepared_images(*chunk))[-1]) == (expected, 1)


def test_relative_path_resolves_against_image_dir_before_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for red, name in enumerate(["1.png", "images/1.png"]):
        write_file(tmp_path / name, make_solid_image(red))
    (chunk,) = stream_values(None, ["1.png"], TableOptions(image_dir="images"), make_fake_embedding(), 2)
    assert get_red_levels(attach_prepared_images(*chunk)) == [1]


class FakeDataFrame(list):
    """Has a shape and yields its columns' names, as pandas' DataFrame does."""

    shape = (2, 2)


@pytest.mark.parametrize("name", ["texts", "images"])
@pytest.mark.parametrize(
    "values",
    [
        FakeDataFrame(["text", "image"]),
        pa.table({"text": ["a"]}),
        {"text": ["a"]},
        {"a", "b"},
        np.array([["a"], ["b"]]),
        np.array("a"),
        np.zeros((4, 4, 3), np.uint8),
        iter(["a"]),
    ],
    ids=lambda values: type(values).__name__,
)
def test_non_column_argument_raises(name, values):
    with pytest.raises(DataError, match=f"{name} must be a list.*give the columns"):
        load_values(**{"texts": None, "images": None, name: values})


@pytest.mark.parametrize("texts", [("a", "b"), np.array(["a", "b"]), {1: "a", 0: "b"}.values()])
def test_any_ordered_column_is_accepted(texts):
    assert load_values(texts, None).texts == ["a", "b"]


def test_arrow_columns_are_accepted():
    table = pa.table({"text": ["a", None], "image": [None, make_solid_image(7)]})
    split = load_values(table["text"], table["image"])
    assert (split.texts, get_red_levels(split)) == (["a", None], [255, 7])


def test_empty_row_does_not_shift_ids(tmp_path):
    path = write_file(tmp_path / "a.csv", "image,text\n,a\n,\n,b\n")
    with pytest.raises(DataError, match="line 3: neither text nor image"):
        list(stream_file(path))
    assert [name for chunk in stream_file(path, on_bad_rows="skip") for name in chunk.ids] == ["0", "2"]
