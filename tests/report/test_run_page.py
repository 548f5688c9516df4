import base64
import csv
import io
import re
import shutil
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from markupsafe import escape
from PIL import Image

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import DataError
from muap_fast.report.confusion import build_confusion_matrix
from muap_fast.report.page import write_report
from tests.support import tiny
from tests.support.fake_runs import MARKUP_TEXT, make_probe_result, update_metrics, write_scored_run

CLASS_NAMES = [MARKUP_TEXT.replace("| ", ""), "食品", "c"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each row's text and gray level encode its index. There are no ids, and the labels can't be learned."""
    directory = tmp_path_factory.mktemp("indexed")
    rng = np.random.default_rng(0)
    with (directory / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "text", "label"])
        for index in range(60):
            Image.new("L", (12, 12), 4 * index).save(directory / f"{index}.png")
            writer.writerow([f"{index}.png", f"<i>row {index}</i>", rng.choice(CLASS_NAMES)])
    return directory


@pytest.fixture(scope="module")
def run(data, tiny_backbone, tmp_path_factory):
    table = pd.read_csv(data / "rows.csv")
    settings = tiny.SETTINGS | {"method": "probe", "val_fraction": 0.4, "missing": "auto", "missing_rate": None}
    return muap_fast.train(
        **settings, data=table, image_dir=data, backbone=tiny_backbone, output=tmp_path_factory.mktemp("run")
    )


class GalleryItem(NamedTuple):
    """A misclassified sample on the page, with the row index that its text and its image encode, if they are matrix."""

    id: str
    text_index: int | None
    image_index: int | None


def read_articles(report_directory):
    return re.findall("<article.*?</article>", (report_directory / "report.html").read_text(), re.DOTALL)


def read_gallery(report_directory):
    items = []
    for article in read_articles(report_directory):
        text_match = re.search(r"&lt;i&gt;row (\d+)", article)
        text_index = int(text_match[1]) if text_match else None
        image_index = None
        if jpeg_match := re.search('base64,(.*?)"', article):
            image = Image.open(io.BytesIO(base64.b64decode(jpeg_match[1])))
            image_index = round(np.mean(image) / 4)
        items.append(GalleryItem(re.search("id</dt><dd><bdi>(.*?)<", article)[1], text_index, image_index))
    return items


def test_page_shows_scores_and_most_confident_errors(run, data, tmp_path):
    main(["report", str(run.folder), "--output", str(tmp_path), "--data", str(data / "rows.csv"), "--errors", "5"])
    error_rows = [row for row in tiny.read_csv(run.folder / "val_predictions.csv") if row["truth"] != row["prediction"]]
    error_rows.sort(key=lambda row: -max(float(row[f"p_{name}"]) for name in CLASS_NAMES))
    items = read_gallery(tmp_path)
    assert [item.id for item in items] == [row["id"] for row in error_rows[:5]]
    assert all(int(item.id) == item.text_index == item.image_index for item in items)

    page = (tmp_path / "report.html").read_text()
    scores = run.metrics["val"]
    assert (
        "<script" not in page
        and f"<div>{escape(CLASS_NAMES[0])}</div>" in page
        and (tmp_path / "reliability.pdf").exists()
    )
    matrix = page[page.index('<table class="matrix">') :].partition("</table>")[0]
    assert [int(count or 0) for count in re.findall(r"(\d*)</td>", matrix)] == np.ravel(scores["confusion"]).tolist()
    baseline_scores = {
        (row["predicted by"], row["score"]): float(row["mean"]) for row in tiny.read_csv(tmp_path / "baselines.csv")
    }
    assert (
        baseline_scores["TF-IDF", "cross-fitted accuracy"]
        == 100 * run.metrics["baselines"]["tfidf"]["estimate"]["value"]
    )
    assert baseline_scores["trained model", "validation calibration error (used for selection)"] == 100 * scores["ece"]
    both, no_text, no_image = (float(row["mean"]) / 100 for row in tiny.read_csv(tmp_path / "without.csv")[:3])
    expected = [subset["accuracy"] for subset in (scores, scores["without"]["text"], scores["without"]["image"])]
    assert [both, no_text, no_image] == pytest.approx(expected)


def test_in_memory_table_needs_data_location(run, tmp_path, without_charts):
    (notice,) = write_report(run.folder, tmp_path, max_error_count=3).notices
    assert (
        "a table in memory" in notice
        and [(item.text_index, item.image_index) for item in read_gallery(tmp_path)] == [(None, None)] * 3
    )
    with pytest.raises(DataError, match="nowhere"):
        write_report(run.folder, tmp_path, max_error_count=3, data_locations={"data": str(tmp_path / "nowhere")})


def test_gallery_omits_changed_text_and_image(run, data, tmp_path, without_charts):
    copy = shutil.copytree(data, tmp_path / "copy")

    def report_on_copy():
        locations = {"data": str(copy / "rows.csv")}
        notices = write_report(run.folder, tmp_path, max_error_count=3, data_locations=locations).notices
        return read_gallery(tmp_path), notices

    (first, second, third), notices = report_on_copy()
    assert not notices
    shutil.copy(copy / f"{second.image_index}.png", copy / f"{first.image_index}.png")
    (copy / f"{third.image_index}.png").unlink()
    items, (notice,) = report_on_copy()
    assert items == [first._replace(image_index=None), second, third._replace(image_index=None)]
    assert "For 2 of the errors" in notice
    pd.read_csv(data / "rows.csv")[::-1].to_csv(copy / "rows.csv", index=False)
    items, _ = report_on_copy()
    assert [(item.text_index, item.image_index) for item in items] == [(None, None)] * 3


def test_withheld_modality_is_dimmed(tiny_run, tmp_path, without_charts):
    assert write_report(tiny_run.folder, tmp_path, max_error_count=99).notices == []
    cases = {row["id"]: row["case"] for row in tiny.read_csv(tiny_run.folder / "test_predictions.csv")}
    actual = set()
    for article in read_articles(tmp_path):
        sample_id = re.search(r">(test\d+)<", article)[1]
        dimmed_tags = re.findall(r"<(\w+) [^>]*withheld", article)
        received_modalities = re.findall(r"only the (\w+)", article)
        actual.add((cases[sample_id], *dimmed_tags, *received_modalities))
    assert actual == {("complete",), ("text_missing", "p", "image"), ("image_missing", "img", "text")}


def test_probe_adapter_is_named_and_is_not_baseline(tmp_path, without_charts):
    run = write_scored_run(tmp_path / "run", [[1, 0, 0]], np.zeros(1, int))
    scores = {"test": {"samples": 1, "accuracy": 1.0, "by_case": {}}, "seconds": 0.0}
    write_report(
        update_metrics(run, probe=make_probe_result(won=True), baselines={"probe": scores, "tfidf": scores}), tmp_path
    )
    assert {row["predicted by"] for row in tiny.read_csv(tmp_path / "baselines.csv")} == {"trained model", "TF-IDF"}
    assert "The adapter and its scores are the probe" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "probe.csv").exists()


def test_multilabel_errors_are_ranked_by_worst_label(tmp_path, without_charts):
    logits = [[2, -1], [5, -6], [3, 3], [4, -4]]
    targets = np.array([[1, 1], [1, 1], [0, 1], [1, 0]])
    (notice,) = write_report(write_scored_run(tmp_path / "run", logits, targets), tmp_path, max_error_count=9).notices
    assert "without their data" in notice and [item.id for item in read_gallery(tmp_path)] == ["1", "2", "0"]
    count_cells = '<td>1</td><td class="number">1</td><td class="number">2</td><td class="number">0</td>'
    assert count_cells in (tmp_path / "report.html").read_text()


def test_confusion_matrix_keeps_most_confused_classes():
    counts = np.eye(50, dtype=int)
    counts[40, 45] = 7
    matrix = build_confusion_matrix({"confusion": counts.tolist(), "by_class": dict.fromkeys(map(str, range(50)))})
    assert (len(matrix.names), matrix.merged_class_count, np.sum(matrix.counts)) == (21, 30, 57)
    assert matrix.counts[matrix.names.index("40")][matrix.names.index("45")] == 7
