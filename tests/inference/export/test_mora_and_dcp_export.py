"""The exports of MoRA and DCP give the probabilities of `predict`."""

import pytest

from tests.inference.export.test_model import assert_matches_predict, load_eager_export, load_export
from tests.support import tiny
from tests.support.exports import write_random_adapter

MORA_SETTINGS = {"method": "mora", "mora_rank": 3, "mora_alpha": 0.01, "mora_targets": "query,key,value"}
DCP_SETTINGS = {"method": "dcp", "prompt_layers": 3}


@pytest.mark.parametrize(
    "settings", [MORA_SETTINGS, DCP_SETTINGS, {"method": "dcp", "first_prompt_layer": -2}], ids=str
)
@pytest.mark.parametrize("start_from_probe", [False, True])
def test_padded_model_matches_predict(towers, tmp_path, monkeypatch, settings, start_from_probe):
    settings = settings | {"start_from_probe": start_from_probe}
    run = write_random_adapter(tmp_path / "run", towers, max_text_len=tiny.TOWER_POSITIONS, **settings)
    assert_matches_predict(load_eager_export(run, tmp_path / "out", monkeypatch), run)


@pytest.mark.parametrize("settings", [MORA_SETTINGS, DCP_SETTINGS], ids=["mora", "dcp"])
@pytest.mark.parametrize("start_from_probe", [False, True])
def test_export_matches_predict(tiny_clip, tmp_path, settings, start_from_probe):
    settings = settings | {"start_from_probe": start_from_probe}
    run = write_random_adapter(tmp_path / "run", tiny_clip, max_text_len=tiny.TOWER_POSITIONS, **settings)
    assert_matches_predict(load_export(run, tmp_path / "out"), run)
