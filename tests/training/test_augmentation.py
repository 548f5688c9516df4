"""--augment: the crops, and runs that train on them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import muap_fast
from muap_fast.config.model import InapplicableSettingError
from muap_fast.embedding import augmentation
from muap_fast.embedding.augmentation import crop_and_resize, draw_crops
from muap_fast.engine import executor
from tests.support import tiny
from tests.support.run_comparison import assert_runs_identical, read_losses

LORA_SETTINGS = {"method": "lora", "lora_rank": 4, "lora_layers": 2, "lr": 1e-3, "baselines": False}


@pytest.fixture
def settings(tiny_settings, tiny_siglip):
    return tiny_settings | LORA_SETTINGS | {"backbone": tiny_siglip, "augment": "crop-flip"}


def test_crops_fit_in_image_and_cover_documented_ranges():
    centers, half_sizes = draw_crops(0, 0, np.arange(10_000), flips=False).transpose(1, 0, 2)
    assert (np.abs(centers) + half_sizes <= 1 + 1e-6).all()
    areas = half_sizes.prod(1)
    ratios = half_sizes[:, 0] / half_sizes[:, 1]
    assert [areas.min(), areas.max(), ratios.min(), ratios.max()] == pytest.approx([0.5, 1, 3 / 4, 4 / 3], abs=0.01)
    assert np.mean(draw_crops(0, 0, np.arange(10_000), flips=True)[:, 1, 0] < 0) == pytest.approx(0.5, abs=0.02)


def test_crop_depends_only_on_seed_step_and_sample():
    crops = draw_crops(1, 2, np.arange(8), flips=True)
    np.testing.assert_array_equal(draw_crops(1, 2, np.array([5, 3]), flips=True), crops[[5, 3]])
    for seed, step_index in [(0, 2), (1, 3)]:
        assert (draw_crops(seed, step_index, np.arange(8), flips=True) != crops).all()


def test_crop_and_flip_match_pillow(device):
    image = tiny.make_image(np.random.default_rng(0), (20, 16))
    pixels = torch.tensor(np.array(image), device=device).permute(2, 0, 1).expand(2, -1, -1, -1)
    crops = torch.tensor([[[0.2, -0.25], [0.6, 0.75]], [[0.2, -0.25], [-0.6, 0.75]]], device=device)
    cropped, flipped = crop_and_resize(pixels, crops).permute(0, 2, 3, 1).cpu().numpy()
    expected = np.array(image.resize(image.size, Image.Resampling.BILINEAR, box=(6, 0, 18, 12)))
    np.testing.assert_allclose(cropped, expected, atol=1)  # Pillow rounds after each axis.
    np.testing.assert_allclose(flipped, expected[:, ::-1], atol=1)


@pytest.mark.parametrize("family", ["vilt", "siglip"])
def test_flip_equals_training_on_flipped_files(settings, family, family_backbone, tmp_path, monkeypatch, device):
    """Only the samples at odd indices are flipped. On ViLT the images have several sizes, which reorders them."""

    def flip_odd_samples(seed, step_index, sample_indices, flips):
        return np.array([[[0, 0], [(-1) ** index, 1]] for index in sample_indices.tolist()], np.float32)

    monkeypatch.setattr(augmentation, "draw_crops", flip_odd_samples)
    data = tiny.write_data(tmp_path / "data", splits={"train": 29})
    settings |= {"backbone": family_backbone, "data": data, "val_fraction": 0, "max_steps": 3, "missing": "none"}
    settings |= {"missing_rate": None, "shuffle": "uniform"}
    if family == "vilt":
        settings["resize"] = "aspect"
        rng = np.random.default_rng(0)
        for index in range(0, 29, 3):
            tiny.make_image(rng, (16, 12)).save(data / f"train{index}.png")
    else:  # The probe that initializes the head would differ between the two sets of files.
        monkeypatch.setattr("muap_fast.training.run.fit_initial_probe", randomize_head)
    actual = muap_fast.train(**settings)
    for index in range(1, 29, 2):
        with Image.open(data / f"train{index}.png") as image:
            flipped_image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        flipped_image.save(data / f"train{index}.png")
    expected = muap_fast.train(**settings | {"augment": "none", "output": tmp_path / "flipped"})
    assert read_losses(actual.folder) == pytest.approx(read_losses(expected.folder), rel=1e-5)


def randomize_head(job):
    weight = job.executor.model.trainables.head.classifier.weight.detach()
    weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))


def test_run_resumes_bit_identically_and_is_independent_of_batching(settings, tmp_path, device):
    settings["epochs"] = 2
    expected = muap_fast.train(**settings | {"output": tmp_path / "uninterrupted"})
    muap_fast.train(**settings, max_steps=5)
    assert_runs_identical(muap_fast.train(output=settings["output"], resume=True), expected)
    other = muap_fast.train(**settings | {"row_budget": 40, "cache": False, "output": tmp_path / "other"})
    assert read_losses(other.folder) == pytest.approx(read_losses(expected.folder), rel=1e-4)


def test_only_training_images_bypass_the_cache(settings, tmp_path, monkeypatch):
    settings |= {"epochs": 1, "kernels": "torch"}
    unaugmented = muap_fast.train(**settings | {"augment": "none", "output": tmp_path / "unaugmented"})
    sequence_counts = [0, 0]  # by tower
    compute_prefix_outputs = executor.compute_prefix_outputs

    def count_and_compute(encoder, dispatcher, batch):
        for tower_index, sequences in batch.towers.items():
            sequence_counts[tower_index] += len(sequences.output_index)
        return compute_prefix_outputs(encoder, dispatcher, batch)

    monkeypatch.setattr(executor, "compute_prefix_outputs", count_and_compute)
    monkeypatch.setattr("muap_fast.training.trainer.warm_up_kernels", lambda loader: None)
    augmented = muap_fast.train(**settings)
    assert sequence_counts == [0, 29 - 8]  # 8 training samples lack their image.
    assert read_losses(augmented.folder)[0] != read_losses(unaugmented.folder)[0]
    assert augmented.metrics["probe"]["val"] == unaugmented.metrics["probe"]["val"]


def test_vilt_probe_trains_on_augmented_images(tiny_settings, tmp_path):
    settings = tiny_settings | {"method": "probe", "max_steps": 1, "baselines": False}
    unaugmented = muap_fast.train(**settings | {"output": tmp_path / "unaugmented"})
    assert read_losses(muap_fast.train(**settings, augment="crop").folder) != read_losses(unaugmented.folder)


def test_probe_on_cached_features_rejects_augmentation(tiny_settings, tiny_siglip):
    with pytest.raises(InapplicableSettingError, match="augment has no effect"):
        muap_fast.train(**tiny_settings | {"backbone": tiny_siglip}, method="probe", augment="crop")


def test_run_without_stored_setting_resumes_unaugmented(tiny_settings):
    path = muap_fast.train(**tiny_settings, max_steps=0, baselines=False).folder / "settings.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({name: value for name, value in stored.items() if name not in ("augment", "lora_from")}))
    muap_fast.train(output=path.parent, resume=True, max_steps=0, augment="none")
    assert json.loads(path.read_text()) == stored
