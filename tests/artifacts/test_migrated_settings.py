"""Values that a migration supplies apply only to the migrated run."""

import shutil
from pathlib import Path

import pytest

import muap_fast
from muap_fast.artifacts.migrations.settings import LEGACY_SETTINGS
from muap_fast.artifacts.stored_settings import load_settings
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json
from tests.support import tiny

# What the release before format 3 wrote into the files of an early run that it resumed.
WRITTEN_ON_RESUME = {"label_spelling": "keep", "check_files": False, "check_quotes": False, "group_column": ""}
WRITTEN_ON_RESUME |= dict.fromkeys(["class_names", "score_missing", "calibrate", "baselines"], False)


@pytest.mark.parametrize("resumed_by", [None, "this release", "the previous release"])
@pytest.mark.parametrize("setting", ["config", "init_from"])
def test_new_run_inherits_no_migrated_value(setting, resumed_by, tiny_data, tmp_path):
    old_directory = shutil.copytree(Path(__file__).parents[1] / "formats/1", tmp_path / "old")
    if resumed_by == "this release":
        muap_fast.train(
            output=old_directory,
            resume=True,
            max_steps=4,
            data=old_directory / "data",
            backbone=old_directory / "backbone",
        )
        assert not read_json_object(old_directory / "settings.json").keys() & LEGACY_SETTINGS.keys()
    elif resumed_by:
        write_json(
            old_directory / "settings.json", read_json_object(old_directory / "settings.json") | WRITTEN_ON_RESUME
        )
        adapter = read_json_object(old_directory / "adapter.json")
        adapter["data"] |= {"label_spelling": "keep", "class_names": False}
        write_json(old_directory / "adapter.json", adapter)
    assert load_settings(old_directory / "settings.json").migrated == LEGACY_SETTINGS

    source = {setting: old_directory / "settings.json" if setting == "config" else old_directory}
    run = muap_fast.train(
        **source, data=tiny_data, backbone=old_directory / "backbone", output=tmp_path / "new", max_steps=0
    )
    saved = read_json_object(run.folder / "settings.json")
    inherited_names = [name for name, value in LEGACY_SETTINGS.items() if saved[name] == value]
    assert set(inherited_names) <= {"class_names"}  # False is also what this data gives


def test_explicit_values_are_inherited(tiny_settings, tmp_path):
    overrides = WRITTEN_ON_RESUME | {"background": "white", "image_bits": 16}
    run = muap_fast.train(**tiny_settings | overrides, max_steps=0)
    new_run = muap_fast.train(config=run.folder / "settings.json", output=tmp_path / "again", max_steps=0)
    assert overrides.items() <= read_json_object(new_run.folder / "settings.json").items()


def test_settings_json_content_is_accepted_as_keywords(tiny_run, tmp_path):
    content = read_json_object(tiny_run.folder / "settings.json")
    run = muap_fast.train(**content, output=tmp_path / "again", max_steps=0)
    assert read_json_object(run.folder / "settings.json") == content
    with pytest.raises(ArtifactError, match="upgrade muap-fast"):
        muap_fast.train(**content | {"format_version": content["format_version"] + 1}, output=tmp_path / "newer")


@pytest.mark.parametrize(("reader_version", "expected"), [(1, 7), (2, 10)])
def test_migrated_run_selects_probe_from_legacy_grid(tiny_settings, tiny_siglip, tmp_path, reader_version, expected):
    data = tiny.write_data(tmp_path / "data", splits={"train": 12, "val": 6})
    settings = tiny_settings | {"data": data, "backbone": tiny_siglip, "reader_version": reader_version}
    assert muap_fast.train(**settings, method="probe", baselines=False).metrics["estimate"]["candidates"] == expected
