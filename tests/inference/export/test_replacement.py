"""An export that replaces another is never loaded as a mix of the two."""

import json
import shutil
import subprocess
import sys

import pytest

import muap_fast
from tests.support.exports import EXPORT_FILES, script, write_random_adapter

pytestmark = pytest.mark.usefixtures("cached_conversion")

# The new export's files are copied, not computed, so that the forked processes need neither torch nor threads.
KILL_SWEEP_PROGRAM = """
import shutil, sys
from itertools import count
from pathlib import Path
from muap_fast.inference.export.directory import FILE_NAMES, RENAMABLE_FILE_NAMES, replace_files
from muap_fast.storage.partials import create_partial_directory
from tests.support.fault_injection import run_until_operation

old, new, results = map(Path, sys.argv[1:])

def replace_export():
    with create_partial_directory(output_directory / "export") as partial_directory:
        for name in (*FILE_NAMES, *RENAMABLE_FILE_NAMES):
            shutil.copy(new / name, partial_directory)
        replace_files(partial_directory, output_directory)

for index in count():
    output_directory = shutil.copytree(old, results / str(index))
    (output_directory / "notes.txt").write_text("user content")
    if not run_until_operation(replace_export, index):
        break
"""


@pytest.fixture(scope="module")
def exports(export_directory, tiny_backbone, tmp_path_factory):
    """The old export, the new one, and the new one's run. They differ in labels, graph, weights and tokenizer."""
    root = tmp_path_factory.mktemp("exports")
    run = write_random_adapter(root / "run", tiny_backbone, method="probe", max_text_len=7)
    metadata = json.loads((run / "adapter.json").read_text())
    labels = [f"new {label}" for label in metadata["labels"]]
    (run / "adapter.json").write_text(json.dumps(metadata | {"labels": labels}))
    return export_directory, muap_fast.export(run, root / "new"), run


def read_export(directory):
    return {name: (directory / name).read_bytes() for name in EXPORT_FILES}


def test_kill_at_any_operation_leaves_one_complete_export_or_no_model(exports, tmp_path):
    old, new, new_run = exports
    subprocess.run([sys.executable, "-c", KILL_SWEEP_PROGRAM, old, new, tmp_path], timeout=300, check=True)
    directories = {"old": [], "new": [], "incomplete": []}
    for directory in tmp_path.iterdir():
        assert (directory / "notes.txt").read_text() == "user content"
        if (directory / "model.onnx").exists():
            assert read_export(directory) in (read_export(old), read_export(new))
            directories["old" if read_export(directory) == read_export(old) else "new"].append(directory)
        else:
            with pytest.raises(ValueError, match="is incomplete"):
                script.Predictor(directory)
            directories["incomplete"].append(directory)
    assert all(directories.values())
    for directory in [*directories["incomplete"], *directories["old"][:3], *directories["new"][:2]]:
        muap_fast.export(new_run, directory)
        assert read_export(directory) == read_export(new) and not list(directory.rglob(".*.partial"))


def test_export_replaced_during_load_is_rejected(exports, tmp_path, monkeypatch):
    def replace_then_load(*arguments, **options):
        monkeypatch.setattr(script.onnxruntime, "InferenceSession", session_class)
        muap_fast.export(new_run, directory)
        return session_class(*arguments, **options)

    old, _, new_run = exports
    directory = shutil.copytree(old, tmp_path / "out")
    session_class = script.onnxruntime.InferenceSession
    monkeypatch.setattr(script.onnxruntime, "InferenceSession", replace_then_load)
    with pytest.raises(ValueError, match="was replaced while it was loading"):
        script.Predictor(directory)
