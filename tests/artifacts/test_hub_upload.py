"""`push_to_hub` and `muap push`, against a mock of the hub."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ArtifactError, ConfigError, OutputError
from tests.support.mock_hub import serve_mock_hub


@pytest.fixture
def hub(monkeypatch):
    with serve_mock_hub(monkeypatch) as server:
        yield server


def test_private_repository_gets_a_working_adapter_and_nothing_else(hub, tiny_run, tiny_data, tmp_path):
    assert muap_fast.push_to_hub(tiny_run, "owner/pets") == f"{hub.endpoint}/owner/pets"
    repository = hub.repositories["owner/pets"]
    files = repository["files"]
    assert repository["private"] and files.keys() == {"adapter.json", "adapter.safetensors", "README.md"}
    assert json.loads((tiny_run.folder / "adapter.json").read_text())["trained_on"]
    assert json.loads(files["adapter.json"])["trained_on"] is None
    for name, content in files.items():
        assert str(tiny_data.parent).encode() not in content
        (tmp_path / name).write_bytes(content)
    assert muap_fast.load(tmp_path).predict(["one two"]) == muap_fast.load(tiny_run).predict(["one two"])
    card = ModelCard(files["README.md"].decode())
    assert 'muap_fast.load("owner/pets")' in card.text and card.data.model_name == "pets"
    assert card.data.base_model is None  # The backbone is local, and `base_model` must be a hub id.


def test_absolute_backbone_path_is_not_uploaded(hub, tiny_run, tiny_backbone, tmp_path):
    run_directory = shutil.copytree(tiny_run.folder, tmp_path / "run")
    content = json.loads((run_directory / "adapter.json").read_text())
    content["backbone"]["name"] = str(tiny_backbone)
    (run_directory / "adapter.json").write_text(json.dumps(content))
    muap_fast.push_to_hub(run_directory, "owner/pets")
    files = hub.repositories["owner/pets"]["files"]
    assert not any(str(tiny_backbone.parent).encode() in content for content in files.values())


def test_public_repository_needs_the_flag(hub, tiny_run, tmp_path, capsys):
    hub.repositories["owner/open"] = {"private": False, "files": {}}
    with pytest.raises(OutputError, match="owner/open exists and is public"):
        muap_fast.push_to_hub(tiny_run, "owner/open")
    assert hub.repositories["owner/open"]["files"] == {}
    (tmp_path / "card.md").write_text("# Mine")
    for repo_id in ("owner/open", "owner/new"):
        main(["push", str(tiny_run.folder), repo_id, "--public", "--card", str(tmp_path / "card.md")])
        assert not hub.repositories[repo_id]["private"] and hub.repositories[repo_id]["files"]["README.md"] == b"# Mine"
        assert f"{hub.endpoint}/{repo_id}" in capsys.readouterr().out


def test_rejected_token_is_an_output_error(hub, tiny_run):
    with pytest.raises(OutputError, match=r"can't upload to owner/pets: .*401"):
        muap_fast.push_to_hub(tiny_run, "owner/pets", token="hf_other")
    assert hub.repositories == {}


def test_bad_input_sends_no_request(hub, tiny_run, tmp_path):
    for repo_id in ("pets", "a/b/c"):
        with pytest.raises(ConfigError, match="OWNER/NAME"):
            muap_fast.push_to_hub(tiny_run, repo_id)
    with pytest.raises(ConfigError, match="private must be True or False"):
        muap_fast.push_to_hub(tiny_run, "owner/pets", private=None)
    with pytest.raises(ConfigError, match=r"absent\.md"):
        muap_fast.push_to_hub(tiny_run, "owner/pets", card=tmp_path / "absent.md")
    with pytest.raises(ArtifactError, match="finished run"):
        muap_fast.push_to_hub(tmp_path, "owner/pets")
    assert hub.request_paths == []
