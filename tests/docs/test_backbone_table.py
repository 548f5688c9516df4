"""The manual's table of backbones and methods must match what training accepts."""

import pytest

import muap_fast
from muap_fast.errors import ConfigError
from tests.support import docs

SETTINGS_BY_FAMILY = {
    "ViLT": {"backbone": "dandelin/vilt-b32-mlm"},
    "SigLIP": {"backbone": "google/siglip-base-patch16-224"},
    "CLIP": {"backbone": "openai/clip-vit-base-patch32"},
    "VisualBERT": {"backbone": "uclanlp/visualbert-vqa-coco-pre", "region_features": "features"},
}
SETTINGS_BY_METHOD = {
    "auto": {},
    "muap": {},
    "mpvr": {},
    "probe": {},
    "ma": {"fusion_layer": 1},
    "lora": {},
    "muap-lora": {},
    "mora": {},
    "dcp": {"prompt_layers": 2},
}


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("row", docs.read_table("reference/backbones.md", "Family"), ids=lambda row: row["Family"])
def test_documented_combinations_train_and_others_are_refused(row):
    common_settings = {"data": "my-data", "max_steps": 1, "baselines": False} | SETTINGS_BY_FAMILY[row["Family"]]
    for method, method_settings in SETTINGS_BY_METHOD.items():
        settings = common_settings | {"method": method} | method_settings
        if row[f"`{method}`"] == "yes":
            assert muap_fast.train(**settings).metrics["method"] == method
        else:
            with pytest.raises(ConfigError, match="method"):
                muap_fast.train(**settings)
