"""An adapter stores vocabularies losslessly, and validates those of an untrusted file."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from muap_fast.artifacts import vocabularies
from muap_fast.artifacts.adapter import load_adapter
from muap_fast.errors import ArtifactError
from muap_fast.storage.files import read_json_object, write_json

UNUSUAL_TERMS = (
    "",
    " ",
    "\0",
    "a\nb",
    "\xff",
    '"\\',
    "é",
    "e\u0301",
    "猫",
    "😀",
    "\ud83d\ude00",
    "\udcff",
    "x" * 10**5,
)


@pytest.fixture
def adapter(tiny_run):
    return load_adapter(str(tiny_run.folder))


def to_tensor(content):
    return torch.tensor(list(content), dtype=torch.uint8)


def test_terms_round_trip_and_stay_out_of_adapter_json(adapter, tmp_path):
    expected = {
        "tfidf": tuple(chr(code_point) + "gram" for code_point in range(300_000)),
        "色/size": UNUSUAL_TERMS,
        "empty": (),
    }
    replace(adapter, vocabularies=expected).save(tmp_path)
    loaded = load_adapter(str(tmp_path))
    assert list(loaded.vocabularies.items()) == list(expected.items())
    torch.testing.assert_close(loaded.tensors, adapter.tensors, rtol=0, atol=0)
    assert read_json_object(tmp_path / "adapter.json")["vocabularies"]["tfidf"] == {"term_count": 300_000}
    assert (tmp_path / "adapter.json").stat().st_size < (adapter.directory / "adapter.json").stat().st_size + 1000


def test_adapter_without_vocabularies_has_no_key(adapter):
    assert adapter.vocabularies == {}
    assert "vocabularies" not in read_json_object(adapter.directory / "adapter.json")


@pytest.mark.parametrize(
    ("term_count", "tensor", "message"),
    [
        (2, None, "'colors' needs a one-dimensional uint8 tensor"),
        (2, torch.zeros(4), "'colors' needs a one-dimensional uint8 tensor"),
        (2, to_tensor(b"a\xffb\xff").view(2, 2), "'colors' needs a one-dimensional uint8 tensor"),
        (2, to_tensor(b"a\xffb"), "declared 2 terms"),
        (2, to_tensor(b"a\xffb\xffc\xff"), "declared 2 terms"),
        (0, to_tensor(b"\xff"), "declared 0 terms"),
        (2, to_tensor(b"a\xff\xc3\xff"), "isn't UTF-8"),
        (2, to_tensor(b"a\xffa\xff"), "the term 'a' twice"),
        (10**30, to_tensor(b"a\xff"), "the limit is 2,097,152"),
        (-1, to_tensor(b"a\xff"), "vocabularies.colors.term_count"),
        (None, to_tensor(b"a\xff"), "'vocabulary/colors' must hold finite floating-point"),
    ],
)
def test_invalid_vocabulary_is_refused_on_load(adapter, tmp_path, term_count, tensor, message):
    adapter.save(tmp_path)
    if term_count is not None:
        content = read_json_object(tmp_path / "adapter.json")
        write_json(tmp_path / "adapter.json", content | {"vocabularies": {"colors": {"term_count": term_count}}})
    if tensor is not None:
        path = tmp_path / "adapter.safetensors"
        path.write_bytes(save(load(path.read_bytes()) | {"vocabulary/colors": tensor}))
    with pytest.raises(ArtifactError, match=f"is corrupt: .*{message}"):
        load_adapter(str(tmp_path))


@pytest.mark.parametrize("limit_name", ["MAX_TERM_COUNT", "MAX_VOCABULARY_BYTES"])
def test_limit_applies_to_all_vocabularies_together(adapter, tmp_path, monkeypatch, limit_name):
    adapter = replace(adapter, vocabularies={"first": ("", "a"), "second": ("", "b")})
    adapter.save(tmp_path)
    monkeypatch.setattr(vocabularies, limit_name, 3)
    with pytest.raises(ArtifactError, match="the limit is 3"):
        load_adapter(str(tmp_path))
    with pytest.raises(ArtifactError, match="the limit is 3"):
        adapter.save(tmp_path / "copy")


@pytest.mark.parametrize(
    ("invalid", "message"), [({"colors": ("a", "a")}, "'a' twice"), ({"": ("a",)}, "at least 1 character")]
)
def test_invalid_vocabulary_is_refused_before_any_write(adapter, tmp_path, invalid, message):
    with pytest.raises(ArtifactError, match=message):
        replace(adapter, vocabularies=invalid).save(tmp_path)
    assert list(tmp_path.iterdir()) == []
