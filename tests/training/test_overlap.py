"""Overlap between training and scored samples is detected, reported and excluded from separate scores."""

import json
import shutil

import numpy as np
import pytest

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError, DataError
from tests.support import tiny
from tests.support.data_builders import write_csv


@pytest.fixture
def data(tiny_data, tmp_path):
    return shutil.copytree(tiny_data, tmp_path / "data")


def read_lines(path):
    return path.read_text().splitlines(keepends=True)


def test_duplicate_images_are_held_out_as_groups(tiny_settings, tmp_path, capsys):
    rng = np.random.default_rng(0)
    rows = [["image", "text", "label"]]
    for image_index in range(60):
        image = tiny.make_image(rng)
        label = rng.integers(2)
        for copy_index in range(5):
            image.save(tmp_path / f"{image_index}-{copy_index}.png")
            rows.append([f"{image_index}-{copy_index}.png", tiny.make_caption(rng, 8), label])
    settings = tiny_settings | {"data": write_csv(tmp_path / "images.csv", rows), "max_steps": 0}
    assert muap_fast.train(**settings).metrics["overlap"] == {"val": {"samples": 0, "whole": 0, "of": 30}}
    assert "held out from train, 6 of 60 groups" in capsys.readouterr().err
    ungrouped = muap_fast.train(**settings | {"output": tmp_path / "by row", "group_column": ""})
    assert ungrouped.metrics["overlap"]["val"]["samples"] == 30


def test_full_overlap_with_training_split_is_reported(tiny_settings, data, capsys):
    shutil.copy(data / "train.csv", data / "test.csv")
    overlap = muap_fast.train(**tiny_settings | {"data": data}, max_steps=0).metrics["overlap"]["test"]
    assert (overlap["samples"], overlap["whole"], overlap["rest"]["samples"]) == (29, 29, 0)
    assert "saw 29 of these 29 samples: 29 whole. So this is no test" in capsys.readouterr().err


def test_unseen_samples_score_as_in_separate_evaluation(tiny_settings, tiny_data, data, tmp_path, capsys):
    shutil.copy(data / "train1.png", data / "renamed.png")
    with (data / "test.csv").open("a") as file:
        file.writelines([*read_lines(data / "train.csv")[3:6], "new,renamed.png,ten ten,b\n"])
    run = muap_fast.train(**tiny_settings | {"data": data, "test_missing": "none"})
    (expected,) = muap_fast.evaluate(run, data=tiny_data, precision="fp32")["results"]
    (combined,) = muap_fast.evaluate(run, data=data, precision="fp32")["results"]
    assert expected["overlap"] == {"samples": 0, "whole": 0, "of": 15}
    for overlap in (run.metrics["overlap"]["test"], combined["overlap"]):
        assert (overlap["samples"], overlap["of"], overlap["rest"]["by_class"]) == (4, 19, expected["by_class"])
        assert overlap["rest"]["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert run.metrics["overlap"]["test"]["whole"] == 3
    assert (
        f"| all that training didn't see | 15 | {expected['accuracy']:.3f} |" in (run.folder / "README.md").read_text()
    )
    main(["evaluate", str(run.folder), "--data", str(data)])
    assert "Training saw 4 of these 19 samples" in capsys.readouterr().out
    main(["report", str(run.folder)])
    (row,) = tiny.read_csv(run.folder / "report" / "unseen.csv")
    assert float(row["mean"]) == pytest.approx(100 * expected["accuracy"])
    assert "training saw some scored samples" in (run.folder / "report" / "scores.md").read_text()


@pytest.mark.parametrize("options", [{}, {"image_column": ""}])
def test_evaluate_detects_renamed_training_samples(tiny_run, data, options):
    rows = tiny.read_csv(data / "train.csv")[::-3]
    for index, row in enumerate(rows):
        row["image"] = (data / row["image"]).rename(data / f"other-{index}.png").name
    table = write_csv(data / "mine.csv", [["image", "text", "label"], *(list(row.values())[1:] for row in rows)])
    with pytest.raises(DataError, match="trained on about 10 of these 10 samples, so they are no test set"):
        muap_fast.evaluate(tiny_run, data=table, **options)
    for overrides in ({"split": "train"}, {"check_overlap": False}):
        assert (
            muap_fast.evaluate(tiny_run, data=table, **options, **overrides)["results"][0]["overlap"]["samples"] == 10
        )


@pytest.mark.parametrize("change", [{"bits": ""}, {"bits": "no base64"}, {"bits": "AAAAA"}, {"probes": 10**9}])
def test_corrupt_training_sketch_is_rejected(tiny_run, tmp_path, change):
    path = shutil.copytree(tiny_run.folder, tmp_path / "run") / "adapter.json"
    content = json.loads(path.read_text())
    content["trained_on"]["pictures"] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(ArtifactError, match=r"corrupt: 'trained_on\.pictures"):
        muap_fast.load(path.parent)
