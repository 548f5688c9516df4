"""Recognizes Hateful Memes, MM-IMDb and UPMC Food-101, as downloaded or as MPVR's Arrow files.

MPVR is the code of Lee et al., "Multimodal Prompting with Missing Modalities for Visual Recognition".
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from muap_fast.config.data import SPLIT_NAMES, TableOptions
from muap_fast.data.dataset import Benchmark
from muap_fast.data.readers.cells import convert_to_string
from muap_fast.data.readers.columns import Column
from muap_fast.data.readers.file_names import SPLIT_BY_ALIAS
from muap_fast.data.readers.formats.batch import Record, group_into_batches, make_unreadable_record
from muap_fast.data.readers.formats.delimited import Dialect, read_delimited_rows
from muap_fast.data.readers.formats.json_rows import load_json
from muap_fast.data.readers.formats.text import open_text
from muap_fast.data.readers.layouts.layout import Layout, RowSource, SourceKey, make_sharded_source
from muap_fast.data.readers.rows import Row, convert_batches
from muap_fast.data.readers.tables import TableReader
from muap_fast.errors import DataError
from muap_fast.modalities.causes import Cause, CauseKind
from muap_fast.storage.files import read_json_object

# MM-IMDb's classes, in the order of MPVR's label vectors.
GENRES = (
    *("Drama", "Comedy", "Romance", "Thriller", "Crime", "Action", "Adventure", "Horror", "Documentary", "Mystery"),
    *("Sci-Fi", "Fantasy", "Family", "Biography", "War", "History", "Music", "Animation", "Musical", "Western"),
    *("Sport", "Short", "Film-Noir"),
)
_GENRE_ORDER = {genre: index for index, genre in enumerate(GENRES)}
# The directories of MM-IMDb's JSON files and of its images, in each of its two distributions.
_MMIMDB_DIRECTORY_NAMES = (("dataset", "dataset"), ("labels", "images"))
# By split, in order of preference.
_MEMES_FILE_STEMS = {
    "train": ["train"],
    "val": ["dev_seen", "dev", "dev_unseen"],
    "test": ["test_seen", "test", "test_unseen"],
}
_MEMES_IMAGE_FIELD = re.compile(r'"img"\s*:\s*"img\\?/\d+\.png"')
_MEMES_TEST_HINT = (
    "The labeled one is test_seen.jsonl, in the later release of Hateful Memes: put it in the directory of train.jsonl."
)
_MPVR_PREFIXES: dict[Benchmark, str] = {"hateful_memes": "hatememes", "mmimdb": "mmimdb", "food101": "food101"}
_COLUMN_INDICES = {Column(role): index for index, role in enumerate(["id", "text", "label", "image"])}


def get_mpvr_file_stem(benchmark: Benchmark, split: str) -> str:
    """Returns the stem of MPVR's files for `split`, such as mmimdb_dev."""
    if split == "val" and benchmark != "food101":
        split = "dev"
    return f"{_MPVR_PREFIXES[benchmark]}_{split}"


def _convert_records(
    file: Path, records: Iterable[Record], image_directory: Path, options: TableOptions
) -> Iterator[Row]:
    """The cells of each of `records` are the id, the text, the label, and the image's path from `image_directory`."""
    image_root = os.path.realpath(image_directory)

    def resolve_image(name: Any) -> str:
        return f"{image_root}/{convert_to_string(name)}"

    batches = group_into_batches(records, _COLUMN_INDICES)
    return convert_batches(str(file), batches, resolve_image, options, has_plots=True)


def _get_image_directory(default_directory: Path, options: TableOptions) -> Path:
    return Path(options.image_dir).expanduser() if options.image_dir else default_directory


def _read_split_file(path: Path) -> dict[str, list[str]]:
    """Returns the ids of each split from the split.json at `path`."""
    content = read_json_object(path, DataError)
    ids_by_split = {SPLIT_BY_ALIAS[key.lower()]: ids for key, ids in content.items() if key.lower() in SPLIT_BY_ALIAS}
    list_count = sum(isinstance(value, list) for value in content.values())
    if list_count > len(ids_by_split):
        raise DataError(f"{path} has {', '.join(content)}: keep one list each for train, val and test")
    for ids in ids_by_split.values():
        if not isinstance(ids, list) or not all(isinstance(item, str) for item in ids):
            raise DataError(f"{path} must hold a list of names for each split")
    return ids_by_split


def _find_hateful_memes_layout(directory: Path, options: TableOptions) -> Layout | None:
    files = {}
    for split, stems in _MEMES_FILE_STEMS.items():
        candidates = (directory / f"{stem}.jsonl" for stem in stems)
        if path := next(filter(Path.is_file, candidates), None):
            files[split] = path
    if not files:
        return None
    with open_text(next(iter(files.values()))) as file:
        if not _MEMES_IMAGE_FIELD.search(file.read(4096)):
            return None
    sources: dict[SourceKey, RowSource] = {
        split: make_sharded_source([path], TableReader(options)) for split, path in files.items()
    }
    return Layout("Hateful Memes", sources, "hateful_memes", labeled_test_hint=_MEMES_TEST_HINT)


def _read_mmimdb_record(imdb_id: str, json_directory: Path) -> Record:
    """Omits the checks of `read_json_object`, because most of each file is cast and crew, which are not read."""
    try:
        content = load_json(json_directory / f"{imdb_id}.json")
    except DataError as error:
        return make_unreadable_record(1, str(error))
    if not isinstance(content, dict):
        return make_unreadable_record(1, "not a JSON object")
    return 1, (imdb_id, content.get("plot"), content.get("genres"), f"{imdb_id}.jpeg")


def _read_mmimdb_rows(
    imdb_ids: list[str], json_directory: Path, image_directory: Path, options: TableOptions
) -> Iterator[Row]:
    records = (_read_mmimdb_record(imdb_id, json_directory) for imdb_id in imdb_ids)
    rows = _convert_records(json_directory, records, image_directory, options)
    for imdb_id, row in zip(imdb_ids, rows, strict=True):
        row.file = str(json_directory / f"{imdb_id}.json")
        if isinstance(row.label, tuple):
            row.label = tuple(genre for genre in row.label if genre in _GENRE_ORDER)
        yield row


def _find_mmimdb_layout(directory: Path, options: TableOptions) -> Layout | None:
    split_file = directory / "split.json"
    if not split_file.is_file():
        return None
    for json_directory_name, image_directory_name in _MMIMDB_DIRECTORY_NAMES:
        json_directory = directory / json_directory_name
        if any(json_directory.glob("[0-9]*.json")):
            image_directory = _get_image_directory(directory / image_directory_name, options)
            sources: dict[SourceKey, RowSource] = {
                split: RowSource("split.json", _read_mmimdb_rows(imdb_ids, json_directory, image_directory, options))
                for split, imdb_ids in _read_split_file(split_file).items()
            }
            return Layout("MM-IMDb", sources, "mmimdb", multilabel=True, class_order=_GENRE_ORDER)
    return None


def _get_food101_class(image_name: str) -> str:
    """Returns apple_pie for apple_pie_1.jpg."""
    return image_name.rpartition("_")[0]


def is_food101_titles_file(path: Path) -> bool:
    return path.name in ("train_titles.csv", "test_titles.csv") and path.absolute().parent.name == "texts"


def read_food101_titles(path: Path, options: TableOptions) -> Iterator[Row]:
    """Reads texts/<split>_titles.csv, which has no header. Its columns are the image's name, title and class."""

    def make_record(line: int, cells: list[str]) -> Record:
        if len(cells) != 3:
            return make_unreadable_record(line, f"{len(cells)} cells in place of file name, title and class")
        image_name, title, class_name = (cell.strip() for cell in cells)
        return line, (image_name, title, class_name, f"{class_name}/{image_name}")

    rows = read_delimited_rows(path, Dialect(","), options.check_quotes)
    records = (make_record(line, cells) for line, cells in rows if cells)
    image_directory = _get_image_directory(path.absolute().parent.parent / "images", options)
    split = path.name.partition("_")[0]
    return _convert_records(path, records, image_directory / split, options)


def _read_food101_split(directory: Path, split: str, image_names: list[str], options: TableOptions) -> Iterator[Row]:
    """Reads the `image_names` that MPVR's split.json lists for `split`."""
    original_split = "test" if split == "test" else "train"  # The download has no validation split.
    if (directory / "text.json").is_file():
        titles = read_json_object(directory / "text.json", DataError)
    else:
        titles_file = directory / "texts" / f"{original_split}_titles.csv"
        titles = {row.sample_id: row.text for row in read_food101_titles(titles_file, options)}

    def generate_records() -> Iterator[Record]:
        for line, name in enumerate(image_names, 1):
            class_name = _get_food101_class(name)
            yield line, (name, titles.get(name), class_name, f"{class_name}/{name}")

    image_directory = _get_image_directory(directory / "images", options) / original_split
    rows = _convert_records(directory / "split.json", generate_records(), image_directory, options)
    titled_count = 0
    for name, row in zip(image_names, rows, strict=True):
        if name in titles:
            row.index = titled_count
            titled_count += 1
        else:  # MPVR omits an image without a title, so its missing tables have no entry for this row.
            row.index = -1
        yield row


def _read_food101_class_order(directory: Path) -> dict[str, int]:
    path = directory / "class_idx.json"
    if not path.is_file():
        return {}
    class_order = read_json_object(path, DataError)
    if not all(isinstance(index, int) for index in class_order.values()):
        raise DataError(f"{path} must give each class an integer")
    return class_order


def _find_food101_layout(directory: Path, options: TableOptions) -> Layout | None:
    sources: dict[SourceKey, RowSource] = {}
    for split in ("train", "test"):
        titles_name = f"texts/{split}_titles.csv"
        if (directory / titles_name).is_file():
            sources[split] = RowSource(titles_name, read_food101_titles(directory / titles_name, options))
    if (directory / "split.json").is_file() and (sources or (directory / "text.json").is_file()):
        sources = {
            split: RowSource("split.json", _read_food101_split(directory, split, image_names, options))
            for split, image_names in _read_split_file(directory / "split.json").items()
        }
    if not sources:
        return None
    return Layout("UPMC Food-101", sources, "food101", class_order=_read_food101_class_order(directory))


def _decode_mpvr_labels(rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Replaces MPVR's numeric labels by names, so that one adapter serves the Arrow files and the original download.

    For Food-101, this also fills `layout.class_order`.
    """
    for row in rows:
        if layout.benchmark == "mmimdb" and isinstance(row.label, tuple):
            if len(row.label) == len(GENRES):
                pairs = zip(GENRES, row.label, strict=True)
                row.label = tuple(genre for genre, indicator in pairs if indicator in ("1", "1.0"))
            else:
                detail = f"the label has {len(row.label)} values, and there are {len(GENRES)} genres"
                row.read_error = Cause(CauseKind.UNREADABLE_ROW, detail)
        elif layout.benchmark == "food101" and isinstance(row.label, str) and row.label.isdecimal():
            class_name = _get_food101_class(row.sample_id) or row.label
            layout.class_order[class_name] = int(row.label)
            row.label = class_name
        yield row


def _find_mpvr_layout(arrow_files: list[Path], options: TableOptions) -> Layout | None:
    files_by_stem = {path.stem: path for path in arrow_files}
    layouts = []
    for benchmark in _MPVR_PREFIXES:
        layout = Layout(f"MPVR's Arrow files for {benchmark}", {}, benchmark)
        if benchmark == "mmimdb":
            layout.multilabel = True
            layout.class_order = _GENRE_ORDER
        for split in SPLIT_NAMES:
            if path := files_by_stem.get(get_mpvr_file_stem(benchmark, split)):
                rows = _decode_mpvr_labels(TableReader(options).read_rows(path), layout)
                layout.sources[split] = RowSource(path.name, rows)
        if layout.sources:
            layouts.append(layout)
    if len(layouts) > 1:
        raise DataError(
            f"{arrow_files[0].parent} has Arrow files of several benchmarks: give each a separate directory"
        )
    return layouts[0] if layouts else None


def find_benchmark_layout(path: Path, options: TableOptions) -> Layout | None:
    """Returns the layout of the file or directory `path` if it is a known benchmark."""
    if not path.is_dir():
        return _find_mpvr_layout([path], options) if path.suffix == ".arrow" else None
    # The archives unpack into data/ or mmimdb/.
    for directory in filter(Path.is_dir, (path, path / "data", path / "mmimdb")):
        layout = (
            _find_mpvr_layout(list(directory.glob("*.arrow")), options)
            or _find_hateful_memes_layout(directory, options)
            or _find_mmimdb_layout(directory, options)
            or _find_food101_layout(directory, options)
        )
        if layout:
            return layout
    return None
