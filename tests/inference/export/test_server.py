"""An export is served without torch, by `muap serve` and by its own serve.py."""

import json
import shutil
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

import muap_fast
from muap_fast.cli.main import main
from tests.support.exports import IMAGES, assert_same_predictions, encode_image, link_packages
from tests.support.servers import TIMEOUT_SECONDS, create_client, encode_base64, serve_in_process

# Importing a module that is None in `sys.modules` fails.
WITHOUT_TORCH_PROGRAM = "import sys; sys.modules['torch'] = None; from muap_fast.cli.main import main; main()"


def list_dependencies(lines):
    """Returns the names of the distributions that the requirements `lines` install."""
    requirements = [requirement for requirement in map(Requirement, lines) if not requirement.marker]
    names = {requirement.name.lower().replace("_", "-") for requirement in requirements}
    return names.union(*(list_dependencies(requires(name) or ()) for name in names))


def assert_serves_run(url, run):
    image = encode_image(IMAGES[1])
    samples = [{"text": "one two", "image": encode_base64(content)} for content in (image, image[:-200])]
    expected = muap_fast.load(run, precision="fp32").predict(["one two"], [image], decoder="pillow")
    with create_client(url) as client:
        row, error_row = client.post("/predict", json={"samples": samples}).json()["predictions"]
        response = client.post("/predict/upload", data={"text": "one two"}, files={"image": image})
        assert "/predict" in client.get("/openapi.json").json()["paths"]
    assert_same_predictions([row], expected)
    assert_same_predictions(response.json()["predictions"], expected)
    assert error_row["error"].startswith("image can't be read")


def test_script_serves_with_only_its_requirements(export_directory, tiny_run, tmp_path):
    names = list_dependencies((export_directory / "requirements.txt").read_text().splitlines())
    assert not names & {"torch", "transformers", "muap-fast"}
    environment = {"PYTHONPATH": str(link_packages(tmp_path / "packages", names)), "PYTHONDONTWRITEBYTECODE": "1"}
    # -S omits site-packages.
    with serve_in_process("-S", export_directory / "serve.py", cwd=tmp_path, env=environment) as (process, url):
        assert_serves_run(url, tiny_run)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_command_serves_an_earlier_export_without_torch_or_its_scripts(export_directory, tiny_run, tmp_path):
    directory = shutil.copytree(export_directory, tmp_path / "export", ignore=shutil.ignore_patterns("*.py"))
    settings = json.loads((directory / "predict.json").read_text())
    del settings["decisions"], settings["precision"]  # Release 0.4 wrote neither.
    (directory / "predict.json").write_text(json.dumps(settings))
    with serve_in_process("-c", WITHOUT_TORCH_PROGRAM, "serve", directory) as (_, url):
        assert_serves_run(url, tiny_run)


@pytest.mark.parametrize(("flags", "message"), [([], "is incomplete"), (["--precision", "bf16"], "is for a run")])
def test_incomplete_export_and_flags_of_a_run_are_rejected(tmp_path, capsys, flags, message):
    (tmp_path / "predict.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(tmp_path), "--port", "0", *flags])
    assert message in capsys.readouterr().err
