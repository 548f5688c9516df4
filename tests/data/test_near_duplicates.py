"""Clusters of near-duplicate images and texts, and their effect on groups and overlap."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from muap_fast.cache import signatures as signature_cache
from muap_fast.cache.signatures import decode_signatures
from muap_fast.data.groups import find_groups
from muap_fast.data.hold_out import hold_out_validation
from muap_fast.data.near_duplicates import cluster_images, hash_normalized_texts
from muap_fast.data.overlap import TrainingSketch, find_overlap
from muap_fast.data.placeholder_images import find_placeholder_images
from muap_fast.data.signature_keys import compute_probe_keys
from muap_fast.data.signatures import LUMA_SIDE, compute_descriptors, compute_signatures
from tests.support.data_builders import (
    encode_image,
    load_test_dataset,
    make_solid_image,
    write_split,
)
from tests.support.sample_images import COPY_FUNCTIONS, make_icon, make_meme, make_natural_image


def cluster_files(files):
    signatures, errors = decode_signatures(files)
    assert not errors
    return cluster_images(signatures).tolist()


def add_noise(image, deviation, rng):
    pixels = np.asarray(image) + rng.normal(0, deviation, (image.height, image.width, 3))
    return encode_image(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


@pytest.mark.parametrize("make_image", [make_natural_image, make_icon, make_meme])
def test_copies_join_their_original_and_similar_images_stay_distinct(make_image):
    images = [make_image(index) for index in range(30)]
    files = [encode(image) for encode in (encode_image, *COPY_FUNCTIONS.values()) for image in images]
    assert cluster_files(files) == list(range(30)) * 5


def test_many_copies_in_two_encodings_form_one_cluster():
    rng = np.random.default_rng(0)
    originals, _ = decode_signatures(
        [encode_image(make_natural_image(0)), COPY_FUNCTIONS["halved"](make_natural_image(0))]
    )
    copies = (originals.repeat(400, 0) + (rng.random((800, originals.shape[1])) < 0.01)).astype(np.uint8)
    assert not cluster_images(copies).any()


def test_blank_images_match_only_the_same_color():
    assert cluster_files(
        [make_solid_image(0), make_solid_image(1), make_solid_image(2), make_solid_image(1, (50, 30))]
    ) == [0, 1, 2, 1]


def test_white_logos_and_dark_16_bit_images_are_not_blank():
    masks = [ImageOps.invert(make_icon(index).convert("L")) for index in range(3)]
    logos = [Image.merge("LA", [Image.new("L", mask.size, 255), mask]) for mask in masks]
    assert cluster_files([encode_image(logo) for logo in [*logos, logos[1].resize((64, 64))]]) == [0, 1, 2, 1]
    scans = [Image.fromarray(np.asarray(mask).astype(np.uint16) * 4) for mask in masks]
    assert cluster_files([encode_image(scan) for scan in [*scans, masks[2]]]) == [0, 1, 2, 2]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_copy_with_orientation_applied_matches(orientation):
    image = make_natural_image(3)
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    files = [encode_image(image, "JPEG", exif=exif), encode_image(ImageOps.exif_transpose(image))]
    assert cluster_files(files) == [0, 0]


def test_texts_match_in_any_case_spacing_and_unicode_form():
    equal = hash_normalized_texts(["Große Café", "GROSSE  cafe\u0301", " große\tcafé\n", "große\u00a0\u200bcafé"])
    assert len(set(equal)) == 1
    assert len(set(hash_normalized_texts(["C", "C++", ":)", ":(", "1.5", "15", None]))) == 7


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
@pytest.mark.parametrize("cache", [True, False])
def test_overlap_and_sketch_find_copied_images_and_normalized_texts(tmp_path, copy_name, cache):
    texts = [f"Caption number {index}" for index in range(20)] + ["No description"] * 12
    write_split(tmp_path, "train", [encode_image(make_natural_image(index)) for index in range(32)], texts)
    test_files = [COPY_FUNCTIONS[copy_name](make_natural_image(index)) for index in [*range(8), *range(40, 56)]]
    variant_texts = [text.upper().replace(" ", "  ") for text in texts]
    test_texts = [*variant_texts[:4], "w", "x", "y", "z", *variant_texts[8:20], *texts[20:24]]
    write_split(tmp_path, "test", test_files, test_texts)
    splits = load_test_dataset(tmp_path, cache=cache)[0].splits
    overlap = find_overlap(splits["train"], splits["test"])
    assert overlap.is_seen.tolist() == [True] * 20 + [False] * 4
    assert overlap.is_duplicate.tolist() == [True] * 4 + [False] * 20
    sketch_overlap = TrainingSketch.from_split(splits["train"]).find_overlap(splits["test"])
    assert sketch_overlap.is_seen.tolist() == overlap.is_seen.tolist()
    assert sketch_overlap.is_duplicate[:4].all() and not sketch_overlap.is_duplicate[8:].any()


@pytest.mark.parametrize("make_image", [make_icon, make_meme])
def test_sketch_does_not_match_similar_but_distinct_images(tmp_path, make_image):
    for name, indices in (("train", range(0, 30, 2)), ("test", range(1, 30, 2))):
        write_split(tmp_path, name, [encode_image(make_image(n)) for n in indices], [f"text {n}" for n in indices])
    splits = load_test_dataset(tmp_path)[0].splits
    assert not TrainingSketch.from_split(splits["train"]).find_overlap(splits["test"]).is_seen.any()


def test_warm_cache_gives_same_groups_without_decoding(tmp_path, monkeypatch):
    files = [encode(make_natural_image(index)) for index in range(4) for encode in COPY_FUNCTIONS.values()]
    write_split(tmp_path, "train", files, [f"text {index}" for index in range(16)])
    expected = np.repeat(range(4), 4).tolist()
    assert find_groups(load_test_dataset(tmp_path)[0].splits["train"]).tolist() == expected
    monkeypatch.delattr(signature_cache, "decode_signatures")
    assert find_groups(load_test_dataset(tmp_path)[0].splits["train"]).tolist() == expected


def test_keys_stored_in_adapters_are_stable():
    thumbnail = (np.arange(3 * LUMA_SIDE**2) ** 2 // 977 % 256).astype(np.uint8).reshape(1, LUMA_SIDE, LUMA_SIDE, 3)
    descriptors, _ = compute_descriptors(compute_signatures(thumbnail), np.arange(1))
    assert compute_probe_keys(descriptors)[0, [0, 128]].tolist() == [4010397433875033402, 8713822226641607308]
    assert hash_normalized_texts(["A b"]).tolist() == [9804581064242713102]


def test_copies_of_small_noise_images_match():
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)) for _ in range(20)]
    files = [encode_image(image) for image in images] + [encode_image(image, "JPEG", quality=50) for image in images]
    assert cluster_files(files + [encode_image(image.resize((24, 24))) for image in images]) == list(range(20)) * 3


def test_independent_noise_on_small_template_is_not_a_duplicate():
    rng = np.random.default_rng(0)
    files = [add_noise(make_natural_image(0).resize((32, 32)), 20, rng) for _ in range(20)]
    assert cluster_files(files) == list(range(20))


@pytest.mark.parametrize("template_count", [1, 2])
def test_noisy_images_of_a_template_keep_their_validation_split(tmp_path, template_count):
    rng = np.random.default_rng(0)
    files = [add_noise(make_natural_image(index % template_count), 6, rng) for index in range(44)]
    assert len(set(cluster_files(files))) == template_count
    write_split(tmp_path, "train", files[:40], [f"text {index}" for index in range(40)])
    write_split(tmp_path, "test", [*files[40:], files[0]], list("vwxyz"))
    dataset = load_test_dataset(tmp_path)[0]
    assert find_placeholder_images(dataset, "auto") == []
    assert find_overlap(dataset.splits["train"], dataset.splits["test"]).is_seen.tolist() == [False] * 4 + [True]
    assert len(hold_out_validation(dataset, 0.1, 0, by_group=True).splits["val"]) == 4


def test_boilerplate_text_in_both_splits_is_not_overlap(tmp_path):
    texts = [f"text {index}" for index in range(20)] + ["no description"] * 12
    write_split(tmp_path, "train", [encode_image(make_natural_image(index)) for index in range(32)], texts)
    splits = hold_out_validation(load_test_dataset(tmp_path)[0], 0.4, 0, by_group=True).splits
    assert 0 < splits["train"].texts.count("no description") <= 10
    assert not find_overlap(splits["train"], splits["val"]).is_seen.any()
