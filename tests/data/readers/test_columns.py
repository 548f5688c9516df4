"""Several text or label columns, and the forms in which a cell refers to its image."""

import base64

import pytest

from muap_fast.config.data import DatasetOptions, TableOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.data.readers.tables import TableReader
from muap_fast.embedding.stream import stream_table
from muap_fast.errors import ConfigError, DataError
from tests.support.data_builders import (
    get_red_levels,
    load_test_dataset,
    make_fake_embedding,
    make_solid_image,
    read_test_dataset,
    write_csv,
    write_file,
    write_jsonl,
)

BASE64_IMAGE = base64.b64encode(make_solid_image(1)).decode()


def write_image_cells(path, *cells):
    return write_jsonl(
        path, [{"image": cell, "text": f"t{index}", "label": index % 2} for index, cell in enumerate(cells * 2)]
    )


def test_text_columns_are_joined_in_flag_order(tmp_path):
    path = write_file(tmp_path / "a.csv", "image,Body,title,label\n,b,t,x\n,,t,x\n1.png,,,x")
    assert read_test_dataset(path, text_column=["title", "body"]).splits["train"].texts == ["t b", "t", None]
    with pytest.raises(DataError, match="no column 'note'"):
        read_test_dataset(path, text_column=["title", "note"])


def test_preferred_text_columns_must_be_all_present_or_all_missing(tmp_path):
    def read_texts(content):
        reader = TableReader(TableOptions(), preferred_columns={"text": ("title", "body")})
        return [row.text for row in reader.read_rows(write_file(tmp_path / "a.csv", content))]

    assert read_texts("body,title\nb,t") == read_texts("text\nt b") == ["t b"]
    with pytest.raises(DataError, match="no column 'body'"):
        read_texts("title,text\nt,x")


def test_indicator_columns_give_multi_hot_targets(tmp_path):
    rows = ["a,1,0,0", "b,TRUE,1.0,no", "c,0,0,0", "d,,,", "e,1,,0", "f,2,0,0"]
    write_file(tmp_path / "train.csv", "\n".join(["text,used,None,1.0", *rows]))
    write_file(tmp_path / "test.csv", "text\ng")
    dataset = read_test_dataset(tmp_path, label_column=["used", "None", "1.0"])
    assert (dataset.classes, dataset.splits["test"].labels) == (("used", "None", "1.0"), None)
    assert dataset.encode_targets("train").tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
    causes = ["no label", "'None' must hold 0 or 1, not nothing", "'used' must hold 0 or 1, not '2'"]
    assert all(cause in str(row.cause) for cause, row in zip(causes, dataset.bad_rows, strict=True))
    with pytest.raises(DataError, match="no column 'new'"):
        read_test_dataset(tmp_path, label_column=["used", "new"])
    options_without_none_column = DatasetOptions(data=tmp_path, image_column="", label_column=["used", "1.0"])
    with pytest.raises(DataError, match="'None' needs a --label-column"):
        read_dataset(options_without_none_column, classes=dataset.classes, only_split="train")


def test_one_hot_columns_give_multiclass_targets(tmp_path):
    dataset = read_test_dataset(
        write_file(tmp_path / "a.csv", "text,b,a\nt,0,1\nu,1,0"), label_column=["b", "a"], task="multiclass"
    )
    assert dataset.encode_targets("train").tolist() == [1, 0]


@pytest.mark.parametrize("names", [["a", ""], ["a", 1], {"a", "b"}, 5])
def test_invalid_column_list_is_rejected(names):
    with pytest.raises(ConfigError, match="--text-column"):
        TableOptions(text_column=names)


@pytest.mark.parametrize(
    "cell",
    [
        *(1, "1", "./1", {"path": "1.png"}, "a;b.png", "c.png, d.png", "raw"),
        *(
            BASE64_IMAGE,
            f"data:image/png;base64,{BASE64_IMAGE}",
            BASE64_IMAGE.rstrip("="),
            base64.encodebytes(make_solid_image(1)).decode(),
        ),
    ],
    ids=lambda cell: str(cell)[:20],
)
def test_cell_resolves_to_one_image(tmp_path, capfd, cell):
    for name in ("1.png", "a;b.png", "c.png, d.png", "raw"):
        write_file(tmp_path / name, make_solid_image(1))
    for name in ("c.png", "raw.png"):  # a file of exactly the cell's name takes precedence over these
        write_file(tmp_path / name, make_solid_image(2))
    assert get_red_levels(load_test_dataset(write_image_cells(tmp_path / "a.jsonl", cell))[0].splits["train"]) == [1, 1]
    assert "several" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "cell", ["1.png;2.png", "1.png | 2.png", "1.png,2.png", "1.png 2.png", "1;2", "['1.png', '2.png']", ["1.png", "2"]]
)
def test_first_of_several_images_is_used(tmp_path, capfd, cell):
    for red_level in (1, 2):
        write_file(tmp_path / f"{red_level}.png", make_solid_image(red_level))
    assert (
        get_red_levels(
            load_test_dataset(write_image_cells(tmp_path / "a.jsonl", cell, "[]", "2.png;"))[0].splits["train"]
        )
        == [1, 255, 2] * 2
    )
    assert "the first is used (2 of 6 rows)" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1", "both exist"),
        (BASE64_IMAGE[:60], "broken image"),
        (BASE64_IMAGE[:61], "Invalid base64"),
        ("data:image/png;base64,", "broken image"),
        ("2", "not found"),
    ],
)
def test_ambiguous_or_invalid_image_cell_is_a_bad_row(tmp_path, cell, cause):
    for name in ("1.png", "1.jpg"):
        write_file(tmp_path / name, make_solid_image(1))
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        load_test_dataset(write_image_cells(tmp_path / "a.jsonl", cell, "1.png"))


@pytest.mark.parametrize(
    "directories", [("train", "test"), ("images/train", "images/test"), ("train_imgs", "test_imgs")]
)
def test_image_directory_is_inferred_per_split(tmp_path, capfd, directories):
    for red_level, (split, directory) in enumerate(zip(["train", "test"], directories, strict=True)):
        write_file(tmp_path / directory / "1.png", make_solid_image(red_level))
        write_image_cells(tmp_path / f"{split}.jsonl", "1")
    assert [get_red_levels(split) for split in load_test_dataset(tmp_path)[0].splits.values()] == [[0, 0], [1, 1]]
    assert f"taken from {tmp_path / directories[1]}" in capfd.readouterr().err


@pytest.mark.parametrize(
    "directories", [["shots"], ["tables/masks"], ["tables/images", "tables/photos"], ["tables/test"]]
)
def test_error_suggests_image_dir_if_all_images_are_missing(tmp_path, directories):
    for directory in directories:
        write_file(tmp_path / directory / "x/1.png", make_solid_image(1))
    path = write_image_cells(tmp_path / "tables/train.jsonl", "x/1.png")
    for read in (
        lambda: load_test_dataset(path),
        lambda: list(stream_table(path, TableOptions(), make_fake_embedding(), 8)),
    ):
        with pytest.raises(DataError) as error:
            read()
        assert f"line 1: image not found: {tmp_path}/tables/x/1.png" in str(error.value)
        assert f"--image-dir {tmp_path / directories[0]}" in str(error.value)
        assert "--on-bad-rows" not in str(error.value)
    assert get_red_levels(load_test_dataset(path, image_dir=tmp_path / directories[0])[0].splits["train"]) == [1, 1]


def test_image_dir_must_exist(tmp_path):
    with pytest.raises(DataError, match="--image-dir gone is not a directory"):
        read_test_dataset(write_csv(tmp_path / "a.csv", [["text", "label"], ["t", "a"]]), image_dir="gone")
