"""The generated dataset and backbone of the demo."""

import pytest

from muap_fast.data.overlap import find_overlap
from muap_fast.errors import OutputError
from muap_fast.training.demo import write_demo
from tests.support.data_builders import load_test_dataset


def test_demo_splits_do_not_overlap(tmp_path):
    data_directory, _ = write_demo(tmp_path / "demo")
    splits = load_test_dataset(data_directory)[0].splits
    assert [find_overlap(splits["train"], splits[name]).is_seen.sum() for name in ("val", "test")] == [0, 0]


def test_existing_directory_without_backbone_is_rejected(tmp_path):
    (tmp_path / "demo").mkdir()
    with pytest.raises(OutputError, match="demo exists and has no backbone/"):
        write_demo(tmp_path / "demo")
