"""`predict` writes the format that --output names, and ids and labels survive a join."""

import gzip
import json
import random
import tracemalloc
import zipfile
from itertools import batched

import numpy as np
import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import OutputError
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.inference import prediction_files, prediction_xlsx
from muap_fast.inference.prediction_files import select_writer
from muap_fast.inference.predictions import iter_rows, make_predictions
from muap_fast.storage.escaping import escape_formula, is_formula, strip_escapes
from tests.support import tiny

pandas, polars, openpyxl = map(pytest.importorskip, ("pandas", "polars", "openpyxl"))

RULE = DecisionRule(("-ve", "+ve", "="), multilabel=False)
NON_FORMULA_IDS = ["-dQw4", "@anna", "--a_B-c", "+ab/c+D==", "@anna@host.org", "-5", "+1.5e-3", "007", "'quoted", "a=b"]
NON_FORMULA_IDS += ['a,"b"', "two\nlines", "é 中", "#N/A!", "f(x)", "a;b", "-1 ", "@anna!"]
FORMULAS = ["=1+1", "=A1", " =A1", "\t=A1", "@SUM(1)", "-2+3", "+1-555-0100", "-cmd|' /C calc'!A0", "+[book]A1"]
FORMULAS += ['=HYPERLINK("x")', "-Sheet2!A1", "a;=1+1", "a\n-SUM (1)", "-1+\nSUM(1)", "＝1+1", "＠SUM（1）"]
TEXT_READERS = {
    ".csv": lambda path: pandas.read_csv(path, dtype={"id": str}),
    ".tsv": lambda path: pandas.read_csv(path, sep="\t", dtype={"id": str}),
}
EXACT_READERS = {
    ".jsonl": lambda path: pandas.read_json(path, lines=True, dtype=False),
    ".json": lambda path: pandas.read_json(path, dtype=False),
    ".parquet": pandas.read_parquet,
    ".arrow": lambda path: polars.read_ipc(path).to_pandas(),
    ".xlsx": lambda path: pandas.read_excel(path, dtype={"id": str}),
}
READERS = TEXT_READERS | EXACT_READERS
READERS |= {f"{suffix}.gz": READERS[suffix] for suffix in (".csv", ".tsv", ".jsonl", ".json")}
READERS |= {"": READERS[".csv"], ".ndjson": READERS[".jsonl"], ".feather": READERS[".arrow"]}
READERS |= {".PARQUET": READERS[".parquet"], "-v1.2": READERS[".csv"], ".tab": READERS[".tsv"]}


def make_batches(ids, rule=RULE):
    """Returns batches of three samples."""
    logits = np.random.default_rng(0).normal(size=(len(ids), len(rule.labels))).astype(np.float32)
    missing_mask = np.arange(len(ids)) % 3
    chunks = [slice(start, start + 3) for start in range(0, len(ids), 3)]
    return [make_predictions(ids[chunk], missing_mask[chunk], logits[chunk], rule) for chunk in chunks]


def write_batches(batches, path, rule=RULE):
    return select_writer(path, rule, "|")(iter(batches), path)


def assert_same_rows(table, expected_rows):
    expected = pandas.DataFrame(expected_rows)
    assert list(table.columns) == list(expected.columns)
    assert table.iloc[:, :3].to_numpy().tolist() == expected.iloc[:, :3].to_numpy().tolist()
    np.testing.assert_allclose(table.iloc[:, 3:], expected.iloc[:, 3:], rtol=1e-6)


@pytest.mark.parametrize("suffix", READERS)
def test_every_format_keeps_exact_ids_and_labels(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(prediction_files, "MAX_ROW_GROUP_ROWS", 12)
    ids = NON_FORMULA_IDS + FORMULAS if suffix in EXACT_READERS else NON_FORMULA_IDS
    path = tmp_path / f"out{suffix}"
    assert write_batches(make_batches(ids), path) == len(ids)
    assert_same_rows(READERS[suffix](path), iter_rows(make_batches(ids)))


@pytest.mark.parametrize("suffix", TEXT_READERS | EXACT_READERS)
def test_every_format_has_top_k_and_abstention(tmp_path, suffix):
    rule = DecisionRule(("a", "=b", "c"), multilabel=False).with_options(top_k=2, min_confidence=0.6)
    probabilities = np.array([[0.125, 0.125, 0.75], [0.375, 0.5, 0.125]], np.float32)
    path = tmp_path / f"out{suffix}"
    write_batches([rule.make_batch(["x", "y"], ["complete"] * 2, probabilities)], path, rule)
    table = READERS[suffix](path)
    assert table.pop("prediction").fillna("null").tolist() == ["c", "null"]
    assert table.to_dict("list") == {
        "id": ["x", "y"],
        "case": ["complete", "complete"],
        "confidence": [0.75, 0.5],
        "abstained": [False, True],
        "top1_label": ["c", "'=b" if suffix in TEXT_READERS else "=b"],
        "top1_probability": [0.75, 0.5],
        "top2_label": ["a", "a"],
        "top2_probability": [0.125, 0.375],
    }


@pytest.mark.parametrize("suffix", TEXT_READERS | EXACT_READERS)
def test_empty_input_gives_a_valid_file(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    assert write_batches([], path) == 0
    assert len(READERS[suffix](path)) == 0


@pytest.mark.parametrize("suffix", TEXT_READERS | EXACT_READERS)
def test_multilabel_prediction_is_a_list_if_the_format_has_lists(tmp_path, suffix):
    rule = DecisionRule(("a", "b"), multilabel=True)
    batch = make_predictions(["x", "y"], np.zeros(2, int), np.array([[1, 1], [-1, 1]], np.float32), rule)
    path = tmp_path / f"out{suffix}"
    write_batches([batch], path, rule)
    column = READERS[suffix](path)["prediction"]
    if suffix in (".csv", ".tsv", ".xlsx"):
        assert column.tolist() == ["a|b", "b"]
    else:
        assert column.map(list).tolist() == [["a", "b"], ["b"]]


@pytest.mark.parametrize("suffix", [".csv", ".tsv.gz"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_csv_escapes_a_late_formula_and_keeps_every_row_with_its_exact_id(tmp_path, formula, suffix):
    ids = [*NON_FORMULA_IDS, formula, "-last", f"'{formula}"]
    path = tmp_path / f"out{suffix}"
    assert write_batches(make_batches(ids), path) == len(ids)
    table = READERS[suffix](path)
    assert not table["id"].map(is_formula).any()
    assert table["id"][: len(NON_FORMULA_IDS)].tolist() == NON_FORMULA_IDS
    assert not table["id_json"].map(is_formula).any()
    table["id"] = table.pop("id_json").map(json.loads)
    assert table["id"].tolist() == ids
    assert_same_rows(table, iter_rows(make_batches(ids)))
    assert list(tmp_path.iterdir()) == [path]


def test_csv_escapes_a_label_that_is_a_formula(tmp_path):
    rule = DecisionRule(("=1+1", "a;=A1"), multilabel=False)
    batch = make_predictions(["x", "y"], np.zeros(2, int), np.eye(2, dtype=np.float32), rule)
    write_batches([batch], tmp_path / "out", rule)
    table = pandas.read_csv(tmp_path / "out")
    assert list(table.columns) == ["id", "prediction", "case", "confidence", "p_=1+1", "p_a;'=A1"]
    assert table["prediction"].tolist() == ["'=1+1", "a;'=A1"]


def test_workbook_has_no_formula_or_error_cell(tmp_path):
    path = tmp_path / "out.xlsx"
    write_batches(make_batches([*FORMULAS, "#N/A"]), path)
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}


def test_workbook_stores_control_characters_and_ids_that_resemble_their_escapes(tmp_path):
    path = tmp_path / "out.xlsx"
    write_batches(make_batches(["tile_x0012_y0034", "=_x0041_", "a\x00", "a\rb"]), path)
    # Excel decodes the last two, and openpyxl doesn't.
    assert READERS[".xlsx"](path)["id"].tolist() == ["tile_x0012_y0034", "=_x0041_", "a_x0000_", "a_x000D_b"]
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert b"_x0012_" not in sheet and b"<f>" not in sheet


@pytest.mark.parametrize("ids", [["a" * 2**15], list("abc")], ids=["cell", "rows"])
def test_workbook_rejects_content_over_excel_limits(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(prediction_xlsx, "MAX_SHEET_ROWS", 3)
    with pytest.raises(OutputError, match=r"Excel.*\.parquet"):
        write_batches(make_batches(ids), tmp_path / "out.xlsx")


@pytest.mark.parametrize("suffix", [".csv.gz", ".json", ".parquet", ".xlsx"])
def test_memory_does_not_grow_with_the_row_count(tmp_path, suffix):
    def measure_peak_bytes(row_count):
        tracemalloc.start()
        id_chunks = batched((f"{index:0500}" for index in range(row_count)), 50)
        batches = (batch._replace(columns=[ids, *batch.columns[1:]]) for ids in id_chunks)
        write_batches(batches, tmp_path / f"out{suffix}")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    batch = make_predictions(["a"] * 50, np.zeros(50, int), np.zeros((50, 3), np.float32), RULE)
    assert measure_peak_bytes(500) + 400_000 > measure_peak_bytes(3000)  # The additional ids are 1.25 MB.


def test_escaping_changes_only_formulas_and_can_be_stripped():
    assert [escape_formula(value) for value in NON_FORMULA_IDS] == NON_FORMULA_IDS
    assert [strip_escapes(cell) for cell in ("'-dQw4", "' =1", "'\tx")] == ["-dQw4", " =1", "\tx"]
    rng = random.Random(0)
    for value in FORMULAS + ["".join(rng.choices("=+-@'(;\t\n a1!＝", k=rng.randint(1, 6))) for _ in range(5000)]:
        assert not is_formula(escape_formula(value))
        assert strip_escapes(escape_formula(value)) == strip_escapes(value)


def write_table(path, ids, **columns):
    texts = [f"one {word}" for word in tiny.WORDS[: len(ids)]]
    pandas.DataFrame({"id": ids, "text": texts, **columns}).to_csv(path, index=False)
    return path


def test_command_and_predict_file_write_the_named_format(tiny_run, tmp_path):
    ids = ["-dQw4", "@anna", "+x"]
    data = write_table(tmp_path / "new.csv", ids)
    predictor = muap_fast.load(tiny_run)
    main(["predict", str(tiny_run.folder), "--data", str(data), "--output", str(tmp_path / "out.parquet")])
    assert_same_rows(pandas.read_parquet(tmp_path / "out.parquet"), predictor.predict(data=data))
    assert predictor.predict_file(data, tmp_path / "out.csv") == 3
    assert sorted(polars.read_csv(data).join(polars.read_csv(tmp_path / "out.csv"), on="id")["id"]) == sorted(ids)
    (tmp_path / "link.jsonl.gz").symlink_to(tmp_path / "target.bin")
    predictor.predict_file(data, tmp_path / "link.jsonl.gz")
    lines = gzip.decompress((tmp_path / "target.bin").read_bytes()).splitlines()
    assert [json.loads(line)["id"] for line in lines] == ids


@pytest.mark.parametrize("name", ["out.xls", "out.pkl", "out.csv.zip", "out.parquet.gz"])
def test_unknown_format_is_rejected_before_the_adapter_is_read(tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        main(["predict", str(tmp_path / "no run"), "--data", "nonexistent.csv", "--output", str(tmp_path / name)])
    assert "names a format that predict doesn't write" in capsys.readouterr().err


def test_predict_file_finishes_despite_an_id_that_is_a_formula(tiny_run, tmp_path, capsys):
    ids = ["-dQw4", "=1+1", "b"]
    data = write_table(tmp_path / "new.csv", ids)
    assert muap_fast.load(tiny_run).predict_file(data, tmp_path / "out.csv") == 3
    rows = tiny.read_csv(tmp_path / "out.csv")
    assert [row["id"] for row in rows] == ["-dQw4", "'=1+1", "b"]
    assert [json.loads(row["id_json"]) for row in rows] == ids
    assert "Join on the column id_json" in capsys.readouterr().err


def test_run_escapes_a_formula_and_keeps_every_exact_id(tiny_settings, tmp_path):
    data = tiny.write_data(tmp_path / "data", splits={"train": 12, "val": 6})
    ids = ["-dQw4", "=1+1", "a;@SUM(1)"]
    write_table(data / "test.csv", ids, image="")
    run = muap_fast.train(**tiny_settings | {"data": data}, max_steps=1)
    rows = tiny.read_csv(run.folder / "predictions.csv")
    assert [row["id"] for row in rows] == ["-dQw4", "'=1+1", "a;'@SUM(1)"]
    assert [json.loads(row["id_json"]) for row in rows] == ids
    assert not any(is_formula(cell) for row in rows for cell in row.values())
    assert "id_json" not in tiny.read_csv(run.folder / "val_predictions.csv")[0]
