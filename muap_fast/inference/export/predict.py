"""Classifies an image with its text, or either alone, with the ONNX model in this directory.

    pip install -r requirements.txt
    python predict.py --text "a red flag" --image flag.png

In Python: `Predictor().predict(texts=["a red flag", None], images=[None, "flag.png"])`. A model with
feature columns or several images takes those by name: `columns={"price": [5, None]}`, or `--column price=5`.
"""

import argparse
import base64
import hashlib
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin
from tokenizers import Tokenizer

from muap_fast.data.features.arguments import select_columns
from muap_fast.data.readers.text_values import parse_text
from muap_fast.evaluation.decisions import DecisionRule
from muap_fast.inference.export.extra_inputs import ExtraPreprocessor
from muap_fast.modalities.image.conversion import convert_to_rgb, make_thumbnail
from muap_fast.modalities.modality import IMAGE, TEXT, get_case_name
from muap_fast.modalities.terms import TermVectorizer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Its official builds report their use to Microsoft otherwise.
import onnxruntime

MODEL_FILE = "model.onnx"
TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "predict.json"
BATCH_SIZE = 16  # At most this many decoded samples are in memory at a time.
LENGTH_BUCKET_SIZE = 16  # Texts in one call of the model differ by fewer tokens than this, which limits the padding.
MAX_CHARACTERS = 2**20
MAX_PIXELS = 160_000_000
MAX_ASPECT_RATIO = 1333 / 800  # ViLT's limit on the long side, relative to `image_size`.


class Sample(NamedTuple):
    text: str  # empty if it is missing
    token_ids: list[int]
    pixels: np.ndarray  # uint8 [height, width, 3]
    case: int  # with the bit of each missing modality
    extra_inputs: dict[str, np.ndarray]  # from `ExtraPreprocessor.prepare_inputs`


def read_source(source: Any) -> bytes | Image.Image:
    """Returns the content of `source` if it is a path, bytes or a file object. A PIL image is returned unchanged."""
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    if hasattr(source, "read"):
        with suppress(AttributeError, OSError):  # A stream is read from its current position.
            source.seek(0)
        return source.read()
    if not isinstance(source, bytes | bytearray | memoryview | Image.Image):
        raise ValueError(f"give a path, bytes, a file object, a PIL image or None, not {type(source).__name__}")
    return source if isinstance(source, Image.Image) else bytes(source)


def open_image(source: bytes | Image.Image) -> Image.Image:
    """Opens `source` without decoding it, and raises ValueError if it is empty or has over MAX_PIXELS pixels."""
    if isinstance(source, bytes):
        Image.init()
        formats = [name for name in Image.ID if name != "EPS"]  # Pillow would execute an EPS file.
        source = Image.open(io.BytesIO(source), formats=formats)
    if not 0 < source.width * source.height <= MAX_PIXELS:
        raise ValueError(f"it must have 1 to {MAX_PIXELS:,} pixels")
    return source


def load_placeholder_matcher(placeholders: list[dict[str, Any]]) -> Callable[[bytes | Image.Image], bool]:
    """Returns a function that tests whether an image matches one of `placeholders`. It needs SciPy.

    `placeholders` describes the "no photo" images that training found.
    """
    from muap_fast.data.signatures import compute_signatures, match_signatures

    hashes = {value for placeholder in placeholders for value in placeholder["hashes"]}
    encoded_signatures = [placeholder["signature"] for placeholder in placeholders if placeholder["signature"]]
    signatures = [np.frombuffer(base64.b64decode(encoded), np.uint8) for encoded in encoded_signatures]

    def is_placeholder(source: bytes | Image.Image) -> bool:
        if isinstance(source, bytes) and hashlib.sha256(source).hexdigest()[:16] in hashes:
            return True
        signature = compute_signatures(make_thumbnail(convert_to_rgb(open_image(source)))[None])
        return any(match_signatures(signature, known[None])[0] for known in signatures)

    return is_placeholder


def resize_keeping_aspect_ratio(image: Image.Image, image_size: int, patch_size: int, resample: int) -> Image.Image:
    """Scales the short side to `image_size` unless the long side would pass its limit, and rounds both to patches."""
    long_side = image_size / min(image.size) * max(image.size)
    limited_long_side = min(long_side, int(MAX_ASPECT_RATIO * image_size))
    short_side = image_size * (limited_long_side / long_side)
    short, long = (max(1, int(side + 0.5) // patch_size) * patch_size for side in (short_side, limited_long_side))
    return image.resize((long, short) if image.width > image.height else (short, long), resample)


def resize_and_center_crop(image: Image.Image, scaled_size: np.ndarray, image_size: int, resample: int) -> Image.Image:
    """Resizes `image` to `scaled_size` [width and height], and returns the square of `image_size` in the center."""
    corners = np.array([scaled_size - image_size, scaled_size + image_size]) // 2
    if scaled_size.prod() <= max(2**22, 2 * image.width * image.height):
        return image.resize(scaled_size.tolist(), resample).crop(corners.ravel().tolist())
    # Enlarging all of a very thin image would exhaust the memory. Crop first, with a margin for the filter's support.
    source_corners = corners * (image.size / scaled_size)
    margin_corners = np.clip([np.floor(source_corners[0]) - 3, np.ceil(source_corners[1]) + 3], 0, image.size)
    box = tuple((source_corners - margin_corners[0]).flat)
    return image.crop(tuple(margin_corners.flat)).resize((image_size, image_size), resample, box)


def resize_image(
    image: Image.Image, image_size: int, patch_size: int, mode: str, filter: str, uncropped_side: int | None = None
) -> Image.Image:
    """Resizes `image` as in training. `mode` is "square", "aspect" or "crop", and `filter` names a Pillow filter."""
    resample = Image.Resampling[filter.upper()]
    if mode == "aspect":
        return resize_keeping_aspect_ratio(image, image_size, patch_size, resample)
    side = uncropped_side or image_size
    scaled_size = np.array(image.size) * side // min(image.size) if mode == "crop" else np.array([side, side])
    return resize_and_center_crop(image, scaled_size, image_size, resample)


def is_missing(value: Any) -> bool:
    """Returns whether `value` is None, NaN, pandas' NA or NaT, or a blank string."""
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def load_text_encoder(path: Path, special_tokens_as_text: bool) -> Callable[[str], list[int]]:
    """Returns a function from a text to its token ids, truncated and padded as the file at `path` specifies."""
    tokenizer: Any = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # tokenizers 1, which requirements.txt installs
        compiled = tokenizer.compile()
        return lambda text: compiled.encode(text, encode_special_tokens=special_tokens_as_text).ids
    tokenizer.encode_special_tokens = special_tokens_as_text  # tokenizers 0.23, which transformers requires
    return lambda text: tokenizer.encode(text).ids


def zip_inputs(texts: Any, images: Any, columns: Any, column_names: Sequence[str]) -> list[tuple[Any, ...]]:
    """Returns each sample's text, image and extra cells. Raises ValueError unless all are sequences of one length."""
    lists = [values for values in (texts, images) if values is not None]
    are_sequences = all(isinstance(values, list | tuple) or len(getattr(values, "shape", ())) == 1 for values in lists)
    if not are_sequences or len(set(map(len, lists))) > 1 or (not lists and columns is None):
        raise ValueError("give a list of texts, a list of images, or both with one length")
    extra_columns = select_columns(columns, column_names, len(lists[0]) if lists else None)
    return list(zip_longest(() if texts is None else texts, () if images is None else images, *extra_columns))


class Preprocessor:
    """Converts texts and images to the model's inputs, under the `settings` of the export in `directory`."""

    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.encode_text = load_text_encoder(directory / TOKENIZER_FILE, settings["special_tokens_as_text"])
        placeholders = settings["placeholder_images"]
        self._is_placeholder = load_placeholder_matcher(placeholders) if placeholders else lambda source: False
        self._vectorizer = TermVectorizer(**settings["tfidf"]) if settings["tfidf"] else None
        side = settings["placeholder_size"]
        self._missing_image_pixels = np.full((side, side, 3), 255, np.uint8)
        self.extras = ExtraPreprocessor(settings.get("extras", {}), self._read_pixels, self._missing_image_pixels)
        # Image editors write more metadata than Pillow's default limit of 1 MB.
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

    def _read_text(self, index: int, text: Any) -> str | None:
        if is_missing(text) or "text" not in self.settings["modalities"]:
            return None
        if not isinstance(text, str):
            raise ValueError(f"texts[{index}] must be a string or None, not {type(text).__name__}")
        text = text.encode(errors="replace").decode()  # The tokenizer rejects an unpaired surrogate.
        return text.strip() if self.settings["literal_texts"] else parse_text(text)

    def _read_pixels(self, name: str, image: Any, may_be_placeholder: bool = False) -> np.ndarray | None:
        if is_missing(image):
            return None
        try:
            source = read_source(image)
            rgb_image = convert_to_rgb(open_image(source), **self.settings["conversion"])
            if may_be_placeholder and self._is_placeholder(source):
                return None
            return np.asarray(resize_image(rgb_image, **self.settings["image"]))
        except Exception as error:  # Pillow's decoders raise many types.
            raise ValueError(f"{name} can't be read: {error}") from error

    def prepare_sample(self, index: int, text: Any, image: Any, *extra_values: Any) -> Sample:
        """Tokenizes `text` and decodes `image`. `index` identifies the sample in error messages."""
        text = self._read_text(index, text)
        extra_inputs, presence_by_bit = self.extras.prepare_inputs(index, extra_values)
        presence_by_bit[TEXT.bit] = text is not None
        modalities = self.settings["modalities"]
        image = image if "image" in modalities else None
        pixels = self._read_pixels(f"images[{index}]", image, may_be_placeholder=any(presence_by_bit.values()))
        presence_by_bit[IMAGE.bit] = pixels is not None
        if not any(presence_by_bit.values()):
            if len(modalities) == 1 and not extra_values:
                raise ValueError(
                    f"sample {index} has no {modalities[0]}, the only modality that the model was trained on"
                )
            raise ValueError(f"sample {index} has neither an image nor a text")
        text_start = (text or "")[:MAX_CHARACTERS]
        case = sum(bit for bit, is_present in presence_by_bit.items() if not is_present)
        pixels = self._missing_image_pixels if pixels is None else pixels
        return Sample(text_start, self.encode_text(text_start), pixels, case, extra_inputs)

    def make_inputs(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        """Returns the model's inputs by name for `samples`, whose images must have one size."""
        lengths = np.array([len(sample.token_ids) for sample in samples], np.int64)
        input_ids = np.zeros((len(samples), lengths.max()), np.int64)
        for index, sample in enumerate(samples):
            input_ids[index, : lengths[index]] = sample.token_ids
        inputs = {
            "input_ids": input_ids,
            "lengths": lengths,
            "pixels": np.stack([sample.pixels for sample in samples]),
            "cases": np.array([sample.case for sample in samples], np.int64),
        }
        inputs |= self.extras.stack_inputs([sample.extra_inputs for sample in samples])
        if self._vectorizer:
            inputs["tfidf"] = self._vectorizer.vectorize_texts([sample.text for sample in samples]).toarray()
        return inputs


class Predictor:
    """Loads the export in `directory`.

    `options` go to onnxruntime's InferenceSession, as in `providers=["CUDAExecutionProvider"]`.
    """

    def __init__(self, directory: str | os.PathLike[str] = Path(__file__).parent, **options: Any) -> None:
        directory = Path(directory)
        settings_json = (directory / SETTINGS_FILE).read_bytes()
        if not (directory / MODEL_FILE).exists():
            raise ValueError(f"the export in {directory} is incomplete, without {MODEL_FILE}: run `muap export` again")
        self.settings = json.loads(settings_json)
        self.labels: list[str] = self.settings["labels"]
        decisions = self.settings.get("decisions", {})  # `muap serve` also loads the exports of earlier releases.
        self.decision_rule = DecisionRule(self.labels, self.settings["multilabel"], **decisions)
        options.setdefault("providers", ["CPUExecutionProvider"])
        self.session = onnxruntime.InferenceSession(directory / MODEL_FILE, **options)
        self.preprocessor = Preprocessor(directory, self.settings)
        self.encode_text = self.preprocessor.encode_text
        self.extra_schema = self.preprocessor.extras
        # `muap export` replaces the settings before the other files.
        if (directory / SETTINGS_FILE).read_bytes() != settings_json:
            raise ValueError(f"the export in {directory} was replaced while it was loading: load it again")

    def _compute_probabilities(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns [samples, classes], with one call of the model for each image size and bucket of text lengths."""
        indices_by_bucket = defaultdict(list)
        for index, sample in enumerate(samples):
            indices_by_bucket[sample.pixels.shape, len(sample.token_ids) // LENGTH_BUCKET_SIZE].append(index)
        probabilities = np.empty((len(samples), len(self.labels)), np.float32)
        for indices in indices_by_bucket.values():
            inputs = self.preprocessor.make_inputs([samples[index] for index in indices])
            (probabilities[indices],) = self.session.run(["probabilities"], inputs)
        return probabilities

    def predict(
        self,
        texts: Sequence[Any] | None = None,
        images: Sequence[Any] | None = None,
        *,
        columns: Any = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Returns one dict for each sample, with the keys `id`, `prediction`, `case`, `confidence` and `p_<label>`.

        None marks a missing text or image, and may replace `texts` or `images`. `options` are `top_k`, and
        `target_precision` or `min_confidence`. `columns` has any feature columns and further images by name, as a dict
        of lists or a DataFrame. Invalid input raises ValueError.
        """
        rule = self.decision_rule.with_options(**options)
        inputs = zip_inputs(texts, images, columns, self.extra_schema.column_names)
        rows = []
        for start in range(0, len(inputs), BATCH_SIZE):
            indices = range(len(inputs))[start : start + BATCH_SIZE]
            samples = [self.preprocessor.prepare_sample(index, *inputs[index]) for index in indices]
            case_names = [get_case_name(sample.case) for sample in samples]
            rows += rule.make_rows(list(map(str, indices)), case_names, self._compute_probabilities(samples))
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints one sample's prediction as JSON.")
    parser.add_argument("--text")
    parser.add_argument("--image", metavar="FILE")
    parser.add_argument("--column", action="append", default=[], metavar="NAME=VALUE", help="a feature or an image")
    parser.add_argument("--top-k", type=int, metavar="K", help="give only the K likeliest labels")
    parser.add_argument("--target-precision", type=float, metavar="P", help="abstain to reach this precision")
    parser.add_argument("--min-confidence", type=float, metavar="C", help="abstain below this confidence")
    options = vars(parser.parse_args())
    if not all("=" in assignment for assignment in options["column"]):
        parser.error("--column must be NAME=VALUE")
    assignments = (assignment.split("=", 1) for assignment in options.pop("column"))
    options["columns"] = {name: [value] for name, value in assignments}
    try:
        print(json.dumps(*Predictor().predict([options.pop("text")], [options.pop("image")], **options)))
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
