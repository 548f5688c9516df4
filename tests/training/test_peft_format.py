"""`muap export --format peft` and --lora-from, against peft itself."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, ViltForQuestionAnswering

import muap_fast
from muap_fast.artifacts.adapter import Adapter
from muap_fast.artifacts.peft_adapter import CONFIG_FILE, TENSORS_FILE, load_peft_adapter
from muap_fast.batching.features import concatenate_features
from muap_fast.cli.main import main
from muap_fast.config.training import TrainOptions
from muap_fast.errors import ArtifactError, ConfigError, OutputError
from muap_fast.inference.export.errors import UnsupportedExportError
from muap_fast.inference.logits import compute_features
from muap_fast.training.lora_from import load_initial_lora
from tests.support import tiny
from tests.support.parity import ParityInputs, build_executor, build_model
from tests.support.reference_dual_encoder import ReferenceDualEncoder
from tests.support.reference_vilt import ReferenceVilt
from tests.support.run_comparison import assert_runs_identical, load_weights

LORA_SETTINGS = {"method": "lora", "lora_rank": 4, "lora_alpha": 6.0, "lora_layers": 2}
INPUTS = ParityInputs.from_random([3, 3], [0, 0])
QUERY_FACTOR = "base_model.model.text_model.encoder.layers.3.self_attn.q_proj.lora_A.weight"


def build_lora_model(backbone, **settings):
    return build_model(backbone, max_text_len=tiny.TOWER_POSITIONS, **LORA_SETTINGS | settings)


def save_adapter(model, directory):
    directory.mkdir()
    Adapter.from_model(model, {}).save(directory)
    return directory


def assert_same_outputs(model, transformers_model, backbone):
    """Compares the features of the engine's `model` with the outputs of transformers' own forward pass."""
    executor = build_executor(model)
    batches = compute_features(executor, executor.compute_parameters(), INPUTS.build_samples(model), np.arange(2))
    actual = concatenate_features(batches).matrix.cpu()
    tensors = model.trainables.copy_tensors()
    if transformers_model.config.model_type == "vilt":
        tokenizer = ReferenceVilt(backbone, model.options, tensors).tokenizer
        pixels = torch.tensor(np.stack(INPUTS.images)).permute(0, 3, 1, 2) / 127.5 - 1
        ids = tokenizer(INPUTS.texts, return_tensors="pt").input_ids
        expected = transformers_model(input_ids=ids, pixel_values=pixels).last_hidden_state[:, 0]
    else:
        reference = ReferenceDualEncoder(backbone, model.options, tensors, torch.float32)
        ids, pixels = reference.preprocess_inputs(INPUTS.texts, INPUTS.images)
        text = transformers_model.get_text_features(input_ids=ids).pooler_output
        expected = torch.cat([text, transformers_model.get_image_features(pixel_values=pixels).pooler_output], 1)
    assert (actual - expected).abs().max() < 1e-4


def test_export_loads_in_peft_with_same_outputs(family_backbone, tmp_path):
    peft = pytest.importorskip("peft")
    model = build_lora_model(family_backbone)
    output = muap_fast.export(save_adapter(model, tmp_path / "run"), tmp_path / "peft", format="peft")
    peft_model = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(family_backbone), output)
    assert_same_outputs(model, peft_model, family_backbone)
    with peft_model.disable_adapter(), pytest.raises(AssertionError):
        assert_same_outputs(model, peft_model, family_backbone)
    assert str(family_backbone.parent) not in (output / CONFIG_FILE).read_text()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("siglip", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        ("clip", {"target_modules": ["fc1", "k_proj"], "rank_pattern": {"fc1": 2}, "alpha_pattern": {"k_proj": 1}}),
        ("vilt", {"target_modules": ["query", "output.dense"], "layers_to_transform": [1, 3]}),
    ],
)
def test_imported_factors_give_outputs_of_peft(family, family_backbone, tmp_path, config):
    """The ViLT is wrapped in a task's head, which prefixes its module names."""
    peft = pytest.importorskip("peft")
    base_model = (ViltForQuestionAnswering if family == "vilt" else AutoModel).from_pretrained(family_backbone)
    peft_model = peft.get_peft_model(base_model, peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **config))
    peft_model.save_pretrained(tmp_path, save_embedding_layers=False)
    model = build_lora_model(family_backbone, lora_layers=4)
    for name, tensor in model.trainables.get_adapter_tensors().items():
        if name.endswith(".b"):
            tensor.zero_()
    load_initial_lora(load_peft_adapter(tmp_path), model)
    assert_same_outputs(model, base_model.vilt if family == "vilt" else base_model, family_backbone)


@pytest.fixture(scope="module")
def source_run(tiny_siglip, tmp_path_factory):
    return save_adapter(build_lora_model(tiny_siglip), tmp_path_factory.mktemp("source") / "run")


@pytest.fixture
def peft_directory(source_run, tmp_path):
    return muap_fast.export(source_run, tmp_path / "peft", format="peft")


@pytest.fixture
def settings(tiny_settings, tiny_siglip, peft_directory):
    return tiny_settings | LORA_SETTINGS | {"backbone": tiny_siglip, "lora_from": peft_directory}


def test_run_starts_from_factors_and_resumes_without_them(settings, source_run, tmp_path, monkeypatch):
    expected = muap_fast.train(**settings | {"output": tmp_path / "uninterrupted"})
    monkeypatch.chdir(tmp_path)
    settings["lora_from"] = "peft"
    initial_weights = load_weights(muap_fast.train(**settings, max_steps=0))
    for name, tensor in load_file(source_run / "adapter.safetensors").items():
        assert not name.startswith("lora.") or torch.equal(initial_weights[name], tensor), name
    shutil.rmtree("peft")
    muap_fast.train(**settings, resume=True, max_steps=5)
    assert_runs_identical(muap_fast.train(output=settings["output"], resume=True), expected)


def test_default_method_accepts_factors_and_augmentation(tiny_data, tiny_siglip, peft_directory, tmp_path):
    settings = {"data": tiny_data, "backbone": tiny_siglip, "epochs": 1, "baselines": False, "output": tmp_path / "run"}
    run = muap_fast.train(**settings, lora_from=peft_directory, augment="crop")
    assert json.loads((run.folder / "settings.json").read_text())["method"] == "auto"


def test_settings_must_cover_the_adapter(peft_directory, tiny_siglip, tiny_clip, tiny_backbone):
    adapter = load_peft_adapter(peft_directory)
    message = "--lora-rank 4 or more, and --lora-layers 2 or more, and --lora-targets that include query,key,value,"
    with pytest.raises(ConfigError, match=message):
        load_initial_lora(adapter, build_lora_model(tiny_siglip, lora_rank=2, lora_layers=1, lora_targets="up"))
    with pytest.raises(ArtifactError, match=r"is \[80, 48\], and that weight is \[80, 24\].*--backbone"):
        load_initial_lora(adapter, build_lora_model(tiny_clip))
    with pytest.raises(ArtifactError, match=r"has factors for 'text_model\.encoder.*such as 'encoder\.layer\.0"):
        load_initial_lora(adapter, build_lora_model(tiny_backbone))


def test_conflicting_settings_are_rejected(settings, tiny_settings, tmp_path):
    with pytest.raises(ConfigError, match="lora_from has no effect with method='mpvr'"):
        muap_fast.train(**tiny_settings, method="mpvr", lora_from=settings["lora_from"])
    with pytest.raises(ConfigError, match="--lora-from and --init-from both"):
        TrainOptions(method="lora", lora_from="peft", init_from="run")
    with pytest.raises(ArtifactError, match=f"lora_from: .* has no {CONFIG_FILE}"):
        muap_fast.train(**settings | {"lora_from": tmp_path})
    assert not settings["output"].exists()


def test_unsupported_config_is_rejected(peft_directory):
    config = json.loads((peft_directory / CONFIG_FILE).read_text())
    for change, message in [
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"use_dora": True}, "use_dora = true"),
        ({"bias": "all"}, 'bias = "all"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_alpha": "8"}, "is corrupt.*lora_alpha"),
        ({"alpha_pattern": {"(q|k)_proj": 1}}, "regular expression .* in alpha_pattern"),
    ]:
        (peft_directory / CONFIG_FILE).write_text(json.dumps(config | change))
        with pytest.raises(ArtifactError, match=message):
            load_peft_adapter(peft_directory)


def test_unsupported_tensors_are_rejected(peft_directory):
    tensors = {name: tensor.clone() for name, tensor in load_file(peft_directory / TENSORS_FILE).items()}
    for change, message in [
        ({"base_model.model.classifier.weight": torch.zeros(2, 2)}, r"classifier\.weight', and only lora_A"),
        ({QUERY_FACTOR: torch.full((4, 48), torch.nan)}, "must hold finite"),
        ({QUERY_FACTOR: torch.zeros(5, 48)}, "q_proj' needs lora_A and lora_B of one rank"),
    ]:
        save_file(tensors | change, peft_directory / TENSORS_FILE)
        with pytest.raises(ArtifactError, match=message):
            load_peft_adapter(peft_directory)
    (peft_directory / TENSORS_FILE).write_bytes(b"truncated")
    with pytest.raises(ArtifactError, match=f"can't read .*{TENSORS_FILE}"):
        load_peft_adapter(peft_directory)


def test_export_replaces_only_its_own_files(source_run, peft_directory):
    muap_fast.export(source_run, peft_directory, format="peft")
    (peft_directory / CONFIG_FILE).write_text("{}")
    with pytest.raises(OutputError, match=f"{CONFIG_FILE}, which has been changed"):
        muap_fast.export(source_run, peft_directory, format="peft")
    assert sorted(path.name for path in peft_directory.glob("[!.]*")) == [CONFIG_FILE, TENSORS_FILE]


def test_export_names_what_it_omits(tiny_backbone, tmp_path, capfd):
    run = save_adapter(build_lora_model(tiny_backbone, method="muap-lora"), tmp_path / "run")
    main(["export", str(run), "--format", "peft", "--output", str(tmp_path / "peft")])
    output = capfd.readouterr()
    assert "head is not included" in output.out and "can't hold the prompts" in output.err


def test_export_needs_factors_and_a_known_format(tiny_backbone, tmp_path):
    run = save_adapter(build_model(tiny_backbone), tmp_path / "run")
    with pytest.raises(UnsupportedExportError, match="method muap has none"):
        muap_fast.export(run, tmp_path / "peft", format="peft")
    with pytest.raises(ConfigError, match="format must be one of onnx, peft, not 'gguf'"):
        muap_fast.export(run, tmp_path / "peft", format="gguf")
    assert not (tmp_path / "peft").exists()
