"""Small synthetic data files, and a fake of the backbone's patch embedder."""

import csv
import io
import json

import numpy as np
import torch
from PIL import Image

from muap_fast.config.data import DatasetOptions
from muap_fast.config.images import ImageOptions
from muap_fast.data.readers.reading import read_dataset
from muap_fast.embedding.attach import attach_images
from muap_fast.embedding.embedding_sources import StoredEmbeddings
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.runtime.ragged import compute_start_offsets, concat_ranges

EMBEDDING_BYTES = 17 * 4 * 4  # of one image under `FakeEmbedder`: 17 tokens of 4 float32 values


class FakeEmbedder:
    """Embeds a patch as its mean red, green and blue and its position. The [CLS] embedding is all -1."""

    image_size = 32
    patch_size = 8
    hidden_size = 4
    crop = False
    uncropped_side = None
    filter = "bicubic"
    class_embeddings = torch.full((1, 4), -1)

    def __init__(self, fingerprint="fake", dtype=torch.float32, device="cpu"):
        self.fingerprint = fingerprint
        self.dtype = dtype
        self.device = torch.device(device)
        self.image_count = 0

    def __call__(self, pixels):
        assert pixels.dtype == torch.uint8
        self.image_count += int((pixels != 255).flatten(1).any(1).sum())  # excludes the white placeholder
        colors = torch.nn.functional.avg_pool2d(pixels.float(), self.patch_size).flatten(2).mT
        positions = torch.arange(colors.shape[1], device=self.device).expand(len(pixels), -1)[..., None]
        return torch.nn.functional.pad(torch.cat([colors, positions], 2), (0, 0, 1, 0), value=-1).to(self.dtype)


def make_fake_embedding():
    return ImageEmbedding(FakeEmbedder(), ImageOptions(), "auto")


def encode_image(image, format="PNG", **save_options):
    buffer = io.BytesIO()
    image.save(buffer, format, **save_options)
    return buffer.getvalue()


def make_solid_image(red, size=(20, 20), format="PNG"):
    """Returns an image file that the level `red` identifies."""
    return encode_image(Image.new("RGB", size, (red, 0, 0)), format)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_csv(path, rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return write_file(path, buffer.getvalue())


def write_jsonl(path, rows):
    return write_file(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_labeled_csv(path, *labels):
    return write_csv(path, [["text", "label"], *(["t", label] for label in labels)])


def write_dataset_directory(directory, sample_count=6, size=lambda index: (20, 20)):
    """Writes train.csv and its images. Sample `index` has the red level `index` and the size `size(index)`."""
    rows = [["id", "image", "text", "label"]]
    for index in range(sample_count):
        write_file(directory / f"images/{index}.png", make_solid_image(index, size(index)))
        rows.append([f"s{index}", f"images/{index}.png", f"text {index}", "ab"[index % 2]])
    write_csv(directory / "train.csv", rows)
    return directory


def write_split(directory, name, files, texts):
    """Writes the table `name`.csv and the image `files`, with alternating labels."""
    rows = [["image", "text", "label"]]
    for index, (content, text) in enumerate(zip(files, texts, strict=True)):
        rows.append([write_file(directory / f"{name}{index}.png", content).name, text, "ab"[index % 2]])
    write_csv(directory / f"{name}.csv", rows)


def write_brightness_data(directory, shift):
    """Writes images without texts, whose 8-bit values are shifted left by `shift`. Brightness determines the class."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for split_name in ("train", "test"):
        lines = ["image,label"]
        for index in range(16):
            values = rng.integers(0, 256 if index % 2 else 60, (12, 12), np.uint16)
            image = Image.fromarray(values << shift if shift else values.astype(np.uint8))
            image.save(directory / f"{split_name}{index}.png")
            lines.append(f"{split_name}{index}.png,{'bright' if index % 2 else 'dark'}")
        (directory / f"{split_name}.csv").write_text("\n".join(lines))
    return directory


def read_test_dataset(path, **settings):
    return read_dataset(DatasetOptions(data=path, **settings))


def load_test_dataset(path, embedder=None, image_options=None, **settings):
    """Returns the data set at `path` with its images attached, and its bad rows."""
    options = DatasetOptions(data=path, **settings)
    dataset, images, bad_rows = attach_images(
        read_dataset(options), embedder or FakeEmbedder(), options, image_options or ImageOptions()
    )
    for split in dataset.splits.values():
        attach_prepared_images(split, images)
    return dataset, bad_rows


def attach_prepared_images(split, images):
    """Stores `images` on the frozen `split`, so that `get_red_levels` needs no other argument."""
    vars(split)["prepared_images"] = images
    return split


def gather_hidden_states(source, sample_indices, is_missing):
    """Returns [tokens, hidden_size]: the embeddings that `source` has for `sample_indices`, concatenated."""
    matrices, starts = source.gather_embeddings(sample_indices, is_missing)
    return torch.cat(matrices)[concat_ranges(starts, source.count_tokens(sample_indices, is_missing))]


def make_token_source(split, image_indices=None):
    if image_indices is None:
        image_indices = split.image_indices
    return StoredEmbeddings(split.prepared_images.store, image_indices, split.prepared_images.embedding.placeholder)


def get_red_levels(split):
    """Returns the red level of the first patch of each sample, which is 255 for a missing image."""
    source = make_token_source(split)
    sample_indices = np.arange(len(split))
    is_missing = split.image_indices < 0
    first_patches = compute_start_offsets(source.count_tokens(sample_indices, is_missing)) + 1
    return gather_hidden_states(source, sample_indices, is_missing)[first_patches, 0].round().int().tolist()


def load_and_count(directory, embedder=None, **settings):
    """Loads the data set in `directory`. Returns the number of images that were embedded, and the red levels."""
    embedder = embedder or FakeEmbedder()
    dataset, _ = load_test_dataset(directory, embedder, **settings)
    return embedder.image_count, get_red_levels(dataset.splits["train"])
