"""The parameters that determine the pixels that the model receives, and whether the host or the device resizes."""

from dataclasses import dataclass
from typing import Literal

from muap_fast.modalities.image.conversion import PER_IMAGE_BITS

Size = tuple[int, int]  # height, width
Filter = Literal["bicubic", "bilinear"]
# Beyond this pixel count, or this multiple of a target side, transferring an image costs more than resizing it first.
MAX_TRANSFERRED_PIXELS = 2**20
MAX_TRANSFERRED_SCALE = 3
MAX_CROPPED_ASPECT_RATIO = 4
MAX_LONG_SIDE_RATIO = 1333 / 800  # in the mode "aspect", relative to `image_size`


@dataclass(frozen=True)
class DecodeConfig:
    image_size: int
    patch_size: int
    # "square" stretches to `image_size`. "aspect" keeps the aspect ratio. "crop" resizes the shorter side to
    # `image_size` and keeps the central square. "thumbnail" returns only the thumbnail.
    mode: Literal["square", "aspect", "crop", "thumbnail"]
    on_device: bool = False  # If `can_resize_on_device`, an image is decoded at its original size and resized later.
    filter: Filter = "bicubic"
    # These three are parameters of `convert_to_rgb`.
    image_bits: int = PER_IMAGE_BITS
    background: str = "auto"
    min_peak_value: int = 0
    with_thumbnail: bool = False  # Pillow also returns the thumbnail, so the signature needs no second decoding.
    # The side that "square" and "crop" resize to, if it exceeds `image_size`. The center is then cropped from that.
    uncropped_side: int | None = None

    def get_target_size(self, height: int, width: int) -> Size:
        """Returns the final size of an image of `height` and `width`.

        The mode "aspect" is MPVR's rule. For ViLT the short side is 384, the long side is at most 639, and both are
        rounded down to multiples of 32.
        """
        if self.mode != "aspect":
            return self.image_size, self.image_size
        short_side = float(self.image_size)
        long_side = self.image_size / min(height, width) * max(height, width)
        max_long_side = int(MAX_LONG_SIDE_RATIO * self.image_size)
        if long_side > max_long_side:
            short_side *= max_long_side / long_side
            long_side = max_long_side
        size = self._round_to_patches(short_side), self._round_to_patches(long_side)
        return size if height < width else (size[1], size[0])

    def _round_to_patches(self, side: float) -> int:
        return max(1, int(side + 0.5) // self.patch_size) * self.patch_size

    def get_uncropped_size(self, height: int, width: int, target_size: Size) -> Size:
        """Returns the size to which an image is resized, before its center is cropped to `target_size`."""
        if self.mode == "aspect":
            return target_size
        side = self.uncropped_side or self.image_size
        if self.mode != "crop":
            return side, side
        short_side = min(height, width)
        return int(side * height / short_side), int(side * width / short_side)

    def needs_resizing(self, height: int, width: int) -> bool:
        return (height, width) != self.get_target_size(height, width) or self.uncropped_side is not None

    def is_thin_crop(self, height: int, width: int) -> bool:
        """Whether the uncropped size could be huge. Pillow resizes such an image, because it can skip the margins."""
        return self.mode == "crop" and max(height, width) > MAX_CROPPED_ASPECT_RATIO * min(height, width)

    def can_resize_on_device(self, height: int, width: int) -> bool:
        """Whether the image is small, and Pillow would resize its width first, as the device does."""
        target_height, target_width = target_size = self.get_target_size(height, width)
        uncropped_size = self.get_uncropped_size(height, width, target_size)
        is_small = (
            height <= MAX_TRANSFERRED_SCALE * target_height
            and width <= MAX_TRANSFERRED_SCALE * target_width
            and height * width <= MAX_TRANSFERRED_PIXELS
        )
        is_width_first = get_intermediate_size(height, width, uncropped_size) == (height, uncropped_size[1])
        is_final_size = (height, width) == target_size  # The device would take such an image for a resized one.
        return is_small and is_width_first and not is_final_size and not self.is_thin_crop(height, width)

    def count_patches(self, height: int, width: int) -> int:
        return (height // self.patch_size) * (width // self.patch_size)

    @property
    def max_patch_count(self) -> int:
        """The maximum over aspect ratios from 1 to 2. Wider images have no more patches, because of the size limit."""
        return max(self.count_patches(*self.get_target_size(100, width)) for width in range(100, 200))


def get_intermediate_size(height: int, width: int, target_size: Size) -> Size:
    """Returns the size between Pillow's two passes. It resizes the height first only if that shrinks far more."""
    target_height, target_width = target_size
    is_height_first = height - target_height > max(0, 2 * (width - target_width))
    return (target_height, width) if is_height_first else (height, target_width)


def get_center_slice(side: int, cropped_side: int) -> slice:
    """Returns the central `cropped_side` pixels of `side`, rounded as in transformers."""
    return slice((side - cropped_side) // 2, (side + cropped_side) // 2)
