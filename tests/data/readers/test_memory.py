"""In-memory tables give the same samples as their files."""

import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import ExifTags, Image

from muap_fast.config.data import DatasetOptions, extract_in_memory_tables
from muap_fast.config.images import ImageOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.embedding.attach import attach_images
from muap_fast.errors import DataError
from tests.support.data_builders import (
    FakeEmbedder,
    attach_prepared_images,
    encode_image,
    get_red_levels,
    load_test_dataset,
    make_solid_image,
    write_file,
)

COLUMNS = {
    "id": [7, None, 9],
    "image": [make_solid_image(1), None, make_solid_image(3)],
    "text": ["Na", "b", None],
    "label": [1, 0, 1],
}
TABLE_FACTORIES = {
    "pyarrow": lambda library, columns: library.table(columns),
    "pandas": lambda library, columns: library.DataFrame(columns),
    "polars": lambda library, columns: library.DataFrame(columns),
    "datasets": lambda library, columns: library.Dataset.from_dict(columns),
}


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


def load_in_memory(data, **settings):
    """Returns the splits with their prepared images, the data set, and the bad rows."""
    overrides, tables = extract_in_memory_tables({"data": data} | settings)
    options = DatasetOptions(**overrides)
    dataset, images, bad_rows = attach_images(
        read_dataset(options, tables=tables), FakeEmbedder(), options, ImageOptions()
    )
    return {name: attach_prepared_images(split, images) for name, split in dataset.splits.items()}, dataset, bad_rows


def assert_matches_columns(split):
    assert (split.ids, split.texts) == (["7", "<row 1>", "9"], ["Na", "b", None])
    assert (get_red_levels(split), split.labels) == ([1, 255, 3], [("1",), ("0",), ("1",)])


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", TABLE_FACTORIES)
def test_table_of_every_library_is_read(name, cache):
    table = TABLE_FACTORIES[name](pytest.importorskip(name), COLUMNS)
    assert_matches_columns(load_in_memory(table, cache=cache)[0]["train"])
    splits = load_in_memory({"train": table, "validation": table}, test=table, cache=cache)[0]
    assert list(splits) == ["train", "val", "test"]
    assert_matches_columns(splits["test"])


def test_pandas_missing_values_and_index_are_read(pandas):
    frame = pandas.DataFrame(COLUMNS).convert_dtypes().astype({"label": "category"})
    frame.loc[1, "image"] = pandas.NA
    assert frame["text"][2] is pandas.NA
    assert_matches_columns(load_in_memory(frame.set_index("id"))[0]["train"])
    assert_matches_columns(load_in_memory(frame.to_dict("records"))[0]["train"])


def test_pandas_label_lists_may_be_arrays_tuples_or_sets(pandas):
    frame = pandas.DataFrame({"text": list("abc"), "label": [np.array(["x", "y"]), ("y",), {"x"}]})
    assert load_in_memory(frame)[1].encode_targets("train").tolist() == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", ["pandas", "polars"])
def test_images_of_every_type_in_one_column(tmp_path, monkeypatch, name, cache):
    library = pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    pixels = np.zeros((9, 9, 3), np.uint8)
    pixels[..., 0] = 5
    file = io.BytesIO(make_solid_image(3))
    images = [
        write_file(tmp_path / "1.png", make_solid_image(1)),
        "1.png",
        bytearray(make_solid_image(2)),
        file,
        file,
        Image.open(io.BytesIO(make_solid_image(4))),
    ]
    images += [pixels, torch.from_numpy(pixels).permute(2, 0, 1), pixels[..., 0], Image.new("RGBA", (9, 9))]
    column = library.Series(images, dtype=object if name == "pandas" else library.Object)
    frame = library.DataFrame({"image": column, "label": [0, 1] * 5})
    assert get_red_levels(load_in_memory(frame, cache=cache, task="multiclass")[0]["train"]) == [
        1,
        1,
        2,
        3,
        3,
        4,
        5,
        5,
        5,
        255,
    ]


def test_pil_image_gets_the_exif_orientation_of_its_file():
    image = Image.new("RGB", (32, 32))
    exif = Image.Exif()
    image.paste((200, 0, 0), (16, 16, 32, 32))
    exif[ExifTags.Base.Orientation] = 3
    file = encode_image(image, exif=exif)
    rows = [{"image": file, "label": 0}, {"image": Image.open(io.BytesIO(file)), "label": 1}]
    assert get_red_levels(load_in_memory(rows)[0]["train"]) == [200, 200]


def test_invalid_in_memory_images_are_bad_rows():
    truncated = Image.open(io.BytesIO(make_solid_image(1, (99, 99))[:90]))
    images = [make_solid_image(1), make_solid_image(2), truncated, b"junk", np.zeros((9, 9, 3)), io.StringIO("text")]
    splits, _, bad_rows = load_in_memory(
        [{"image": image, "label": index % 2} for index, image in enumerate(images)], on_bad_rows="skip"
    )
    causes = ["broken image", "broken image", "must be uint8", "binary mode"]
    assert all(cause in str(row.cause) for cause, row in zip(causes, bad_rows, strict=True))
    assert (get_red_levels(splits["train"]), str(bad_rows[0])[:15]) == ([1, 2], "<list>, line 3:")
    rows = [{"image": image, "text": "t", "label": index % 2} for index, image in enumerate(images)]
    assert get_red_levels(load_in_memory(rows, on_bad_rows="missing")[0]["train"]) == [1, 2, 255, 255, 255, 255]


@pytest.mark.parametrize("role", ["id", "image"])
def test_float_ids_with_lost_digits_are_rejected(pandas, role):
    frame = pandas.DataFrame({role: [1234567890123456789, None], "text": ["a", "b"], "label": [0, 1]})
    with pytest.raises(DataError, match=f"the {role} column of <DataFrame> .* lost their last digits"):
        load_in_memory(frame)


def test_paths_start_from_working_directory_without_inference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "images/1.png", make_solid_image(1))
    table = pa.table({"image": [1.0, None], "text": ["a", "b"], "label": [0, 1]})
    with pytest.raises(DataError, match=f"--image-dir {tmp_path}/images"):
        load_in_memory(table)
    assert get_red_levels(load_in_memory(table, image_dir="images")[0]["train"]) == [1, 255]


def test_class_label_columns_as_texts_and_as_indicators():
    datasets = pytest.importorskip("datasets")
    names = {"text": ["pot", "lamp"], "used": ["yes", "no"], "metal": ["other", "metal"]}
    features = datasets.Features(
        {column: datasets.ClassLabel(names=class_names) for column, class_names in names.items()}
    )
    table = datasets.Dataset.from_dict({column: [0, 1] for column in names}, features)
    train = load_in_memory(table, label_column=["used", "metal"])[0]["train"]
    assert (train.texts, train.labels) == (["pot", "lamp"], [("used",), ("metal",)])
    with pytest.raises(DataError, match="has a transform"):
        load_in_memory(table.with_transform(dict))


def test_hugging_face_dataset_is_equal_in_memory_and_on_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"image": datasets.Image(), "text": datasets.Value("string")}
    features["label"] = datasets.ClassLabel(names=["pot", "lamp"])
    columns = {
        "image": [{"bytes": make_solid_image(index)} for index in range(5)],
        "text": list("abcde"),
        "label": [0, 1, 0, 1, 1],
    }
    full_dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    splits = datasets.DatasetDict(train=full_dataset.select([3, 0, 4]), test=full_dataset.select([2, 1]))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    _, in_memory, _ = load_in_memory(splits)
    on_disk, _ = load_test_dataset(tmp_path)
    assert (in_memory.classes, get_red_levels(in_memory.splits["train"])) == (("pot", "lamp"), [3, 0, 4])
    assert in_memory.compute_fingerprint() == on_disk.compute_fingerprint()
    assert get_red_levels(load_test_dataset(tmp_path / "test")[0].splits["train"]) == [2, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": pa.table(COLUMNS), "extra": pa.table(COLUMNS)}, "not train, extra"),
        (COLUMNS, "pyarrow.table"),
        (iter([]), "is no table"),
        (5, "is no table"),
        (pa.table(COLUMNS).slice(0, 0), "<Table> has no rows"),
    ],
)
def test_non_table_is_rejected(data, message):
    with pytest.raises(DataError, match=message):
        load_in_memory(data)


def test_reading_imports_no_optional_library(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,label\na,x")
    script = f"""
import sys
from muap_fast.config.data import DatasetOptions
from muap_fast.data.readers.reading import read_dataset
read_dataset(DatasetOptions(data={str(path)!r}, test="table"), tables={{"test": [{{"text": "t"}}]}})
assert not sys.modules.keys() & {{"pandas", "polars", "datasets", "openpyxl"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
