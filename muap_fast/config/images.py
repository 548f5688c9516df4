"""Settings for image preprocessing. Imports nothing heavy, so that `muap --help` stays fast."""

from typing import Literal

from pydantic import field_validator

from muap_fast.config.base import Options, define_option


class BitDepthOptions(Options):
    """Image bit depth."""

    image_bits: int | None = define_option(
        None,
        "significant bits of 16-bit images; 0 scales each image by its own depth (default: from the training data)",
        ge=0,
        le=32,
    )

    @field_validator("image_bits")
    @classmethod
    def _validate_image_bits(cls, image_bits: int | None) -> int | None:
        if image_bits is not None and 0 < image_bits < 8:
            raise ValueError(f"give 0, or at least 8 bits, not {image_bits}")
        return image_bits


class ImageOptions(BitDepthOptions):
    """Image preprocessing. These settings change the model's inputs, so the adapter records them."""

    resize: Literal["square", "aspect"] = define_option(
        "square", "resize to the backbone's square, or to MPVR's sizes with the aspect ratio kept"
    )
    placeholder: Literal["white", "drop"] = define_option(
        "white", "replace a missing image with a white one, as in the papers, or keep only its [CLS] token"
    )
    background: Literal["auto", "white"] = define_option(
        "auto", "color under transparent pixels; auto is white, or dark where white would hide light content"
    )
