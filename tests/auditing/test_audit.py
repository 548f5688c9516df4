"""`muap audit` and `muap_fast.audit`, from a data set's files to the CSV file and the page."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import muap_fast
from muap_fast.auditing.duplicates import find_conflicts
from muap_fast.auditing.findings import COLUMN_NAMES
from muap_fast.auditing.inputs import load_audit_inputs
from muap_fast.cli.main import main
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.data import extract_in_memory_tables
from muap_fast.engine.executor import Executor
from muap_fast.errors import ConfigError, OutputError
from muap_fast.runtime.device_config import resolve_device_config
from tests.support import catalog, tiny

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
MARKUP = '<script>alert(1)</script> "{{ 1 }}"'


def write_dataset(directory, sample_count=90):
    """An image's color is its label. Samples 3 and 88 are mislabeled, and sample 89 is a copy of sample 4."""
    rng = np.random.default_rng(0)
    rows = []
    for index in range(sample_count):
        label = list(COLORS)[index % 3]
        pixels = np.clip(COLORS[label] + rng.normal(0, 25, (12, 12, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        text = tiny.make_caption(rng, 8) if index % 4 else ""
        rows.append({"id": f"s{index}", "image": f"{index}.png", "text": text, "label": label})
    rows[3] |= {"id": "=1+1", "label": "blue", "text": MARKUP}
    rows[88]["label"] = "red"
    rows[89] |= {"image": rows[4]["image"], "text": rows[4]["text"]}
    for name, split_rows in (("train", rows[:80]), ("test", rows[80:])):
        with (directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(split_rows)
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("audited"))


@pytest.fixture(scope="module")
def output(data, tiny_siglip, tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "audit.csv"
    main(["audit", *tiny.to_flags({"data": data, "backbone": tiny_siglip, "output": path})])
    return path


def test_table_ranks_the_issues_and_escapes_formulas(output):
    rows = tiny.read_csv(output)
    assert list(rows[0]) == [*COLUMN_NAMES, "id_json"]
    summaries = [(json.loads(row["id_json"]), row["split"], row["issues"], row["suggested_label"]) for row in rows]
    assert set(summaries[:3]) == {
        ("=1+1", "train", "label_error|outlier", "red"),  # Only its text has unknown tokens.
        ("s88", "test", "label_error", "green"),
        ("s89", "test", "label_error|conflicting_duplicate", "green"),
    }
    assert summaries[3] == ("s4", "train", "conflicting_duplicate", "")
    assert (rows[3]["duplicate_id"], rows[3]["duplicate_split"]) == ("s89", "test")
    assert {row["issues"] for row in rows[4:]} <= {"outlier"}
    assert "'=1+1" in {row["id"] for row in rows}
    probabilities = [float(row["error_probability"]) for row in rows[:4]]
    assert probabilities == sorted(probabilities, reverse=True)


def test_page_shows_the_samples_as_text(output, data):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    page = output.with_suffix(".html").read_text()
    parser.feed(page)
    assert MARKUP in texts and "script" not in dict(tags) and str(data) not in page
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) >= 3 + 2 * 2 and all(source.startswith("data:image/jpeg;base64,") for source in sources)


def test_training_and_a_second_audit_encode_nothing_again(output, data, tiny_siglip, tmp_path, monkeypatch):
    encoded_counts = []
    iter_batches = Executor.iter_batches

    def count_samples(executor, samples, sample_indices, *arguments, **keywords):
        if samples.targets is not None:  # The class names have no targets.
            encoded_counts.append(len(sample_indices))
        return iter_batches(executor, samples, sample_indices, *arguments, **keywords)

    monkeypatch.setattr(Executor, "iter_batches", count_samples)
    rows = muap_fast.audit(data=data, backbone=tiny_siglip, output=output, all_rows=True)
    assert len(rows) == len(tiny.read_csv(output)) == 90 and rows[-1]["issues"] == []
    muap_fast.train(data=data, backbone=tiny_siglip, output=tmp_path, method="auto", preset="fast", baselines=False)
    assert encoded_counts == []
    muap_fast.audit(data=data, backbone=tiny_siglip, cache=False)
    assert encoded_counts


def test_multilabel_table_in_memory_on_a_joint_backbone(data, tiny_backbone):
    table = [row | {"label": [row["label"], "any"]} for row in tiny.read_csv(data / "train.csv")]
    table[0]["label"] = ["any", "rare"]
    table.append(table[1] | {"id": "copy", "label": ["green"]})
    test_table = [{"id": "new", "text": "ten", "label": ["unseen"]}, {"id": "old", "text": "six", "label": ["red"]}]
    rows = muap_fast.audit(train=table, test=test_table, image_dir=data, backbone=tiny_backbone, all_rows=True)
    rows_by_id = {row["id"]: row for row in rows}
    assert len(rows) == 83 and rows_by_id["new"]["label"] == ["unseen"]
    assert {row["outlier_feature"] for row in rows} <= {"joint", None}
    assert rows_by_id["copy"]["duplicate_id"] == "s1" and rows_by_id["s1"]["label"] == ["any", "green"]


@pytest.fixture(scope="module")
def catalog_rows(tmp_path_factory):
    """The rows of a catalog's training split, with absolute image paths."""
    directory = catalog.write_catalog(tmp_path_factory.mktemp("catalog"))
    rows = tiny.read_csv(directory / "train.csv")
    return [row | {name: row[name] and str(directory / row[name]) for name in ("image", "back")} for row in rows]


@pytest.mark.parametrize(
    "columns",
    [{"feature_column": catalog.FEATURE_COLUMNS}, {"image_column": ["image", "back"]}],
    ids=["features", "image2"],
)
def test_extra_modality_alone_reveals_the_wrong_labels(columns, catalog_rows, tiny_siglip, tmp_path):
    rows = [row for row in catalog_rows if row["brand"] and row["back"]]
    # Only the class "a" has its brand. The first flipped sample has neither a text nor a first image.
    flipped_ids = [next(row["id"] for row in rows if row["label"] == "a" and not (row["text"] or row["image"]))]
    flipped_ids += [row["id"] for row in rows if row["label"] == "a" and row["text"]][::12]
    rows = [row | {"label": "c"} if row["id"] in flipped_ids else row for row in rows]
    output = tmp_path / "audit.csv"
    findings = muap_fast.audit(train=rows[:-20], test=rows[-20:], backbone=tiny_siglip, output=output, **columns)
    suggestions = {row["id"]: row["suggested_label"] for row in findings if "label_error" in row["issues"]}
    assert suggestions == dict.fromkeys(flipped_ids, "a")
    assert "features" not in {row["outlier_feature"] for row in findings}
    error_section = output.with_suffix(".html").read_text().split("<h2>")[1]
    expected_image_count = sum(
        bool(row[name]) for row in rows if row["id"] in flipped_ids for name in columns.get("image_column", ["image"])
    )
    assert error_section.count("<img") == expected_image_count
    assert error_section.count("brand: Acme; price: $") == len(flipped_ids) * ("feature_column" in columns)


def test_second_image_links_samples_across_splits(catalog_rows, tiny_siglip):
    rows = [row for row in catalog_rows if row["back"]]
    original = rows[0]
    copy = {**original, "id": "copy", "image": "", "text": "ten ten", "label": "b" if original["label"] == "a" else "a"}
    settings = {"backbone": tiny_siglip, "image_column": ["image", "back"]}
    inputs = load_audit_inputs(*extract_in_memory_tables({"train": rows, "test": [copy], **settings}))
    assert inputs.groups[-1] == inputs.groups[0] != inputs.groups[1]
    assert find_conflicts(inputs.split)[len(rows)].other_index == 0


def test_encoding_stores_its_choice_of_implementations(data, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path))
    device_config = resolve_device_config(ComputeOptions())
    assert not device_config.create_dispatcher().autotune_cache
    load_audit_inputs({"data": data, "backbone": tiny_siglip}, {})
    assert device_config.create_dispatcher().autotune_cache


@pytest.mark.parametrize("protected_name", ["audit.csv", "audit.html"])
def test_users_file_is_refused_before_the_data_is_read(protected_name, tmp_path):
    (tmp_path / protected_name).write_text("mine")
    with pytest.raises(OutputError, match=protected_name):
        muap_fast.audit(data=tmp_path / "absent", output=tmp_path / "audit.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_invalid_settings_are_named(tmp_path):
    with pytest.raises(ConfigError, match="data is needed"):
        muap_fast.audit()
    with pytest.raises(ConfigError, match="unknown setting: epochs"):
        muap_fast.audit(data=tmp_path, epochs=1)
    with pytest.raises(OutputError, match=r"output must name a \.csv file"):
        muap_fast.audit(data=tmp_path, output=tmp_path / "audit.html")
