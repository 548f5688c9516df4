"""Decodes and resizes with NVIDIA DALI: on the GPU, or in DALI's CPU pipeline if the device is the CPU."""

import threading
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from muap_fast.errors import DeviceError
from muap_fast.modalities.image.preprocessing import ImageHeader
from muap_fast.modalities.image.sizing import DecodeConfig, Filter, Size, get_center_slice, get_intermediate_size
from muap_fast.runtime.transfers import synchronize_stream

MAX_BATCH_SIZE = 256
_FLIPPED_AXES = [(), (1,), (0, 1), (0,)]  # for the EXIF orientations 1 to 4, and for 5 to 8 after a transposition


@cache
def get_dali_version() -> str | None:
    """Returns None if DALI is not installed."""
    try:
        from nvidia import dali
    except ImportError:
        return None
    return str(dali.__version__)


def is_dali_compatible_with_driver() -> bool:
    """A driver that runs torch supports builds for the same or an older CUDA version, but perhaps no newer one."""
    from nvidia import dali

    dali_cuda_major = int(str(dali.__cuda_version__)[:2])  # The attribute has the version's digits without dots.
    torch_cuda_major = int((torch.version.cuda or "0").partition(".")[0])
    return dali_cuda_major <= torch_cuda_major


def _orient_and_crop(image: Tensor, header: ImageHeader, target_size: Size) -> Tensor:
    """Returns a copy of `image` [height, width, 3], oriented as by `exif_transpose` and cropped to `target_size`."""
    if header.is_transposed:
        image = image.transpose(0, 1)
    image = image.flip(_FLIPPED_AXES[(header.orientation - 1) % 4])
    return image[tuple(map(get_center_slice, image.shape[:2], target_size))].contiguous()


def _compute_pass_sizes(header: ImageHeader, target_size: Size, config: DecodeConfig) -> tuple[Size, Size]:
    """Returns the image's size after each of the two resizing passes, in the orientation in which it is stored."""
    uncropped_size = config.get_uncropped_size(*header.size, target_size)
    intermediate_size = get_intermediate_size(*header.size, uncropped_size)
    if header.is_transposed:
        return intermediate_size[::-1], uncropped_size[::-1]
    return intermediate_size, uncropped_size


class DaliPipeline:
    def __init__(self, device: torch.device, thread_count: int) -> None:
        self._device = device
        self._thread_count = thread_count
        self._lock = threading.Lock()
        self._pipelines: dict[Filter, Any] = {}
        # A separate stream never waits for the encoder. With high priority it is never a CUDA graph's capture stream.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def _build_pipeline(self, filter_name: Filter) -> Any:
        from nvidia.dali import Pipeline, fn, types

        on_gpu = self._device.type == "cuda"
        interpolation = {"bicubic": types.INTERP_CUBIC, "bilinear": types.INTERP_LINEAR}[filter_name]
        pipeline = Pipeline(
            batch_size=MAX_BATCH_SIZE,
            num_threads=self._thread_count,
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1,
            exec_dynamic=True,
        )
        with pipeline:
            images = fn.decoders.image(
                fn.external_source(name="encoded", dtype=types.UINT8),
                device="mixed" if on_gpu else "cpu",
                output_type=types.RGB,
                jpeg_fancy_upsampling=True,
                adjust_orientation=False,  # DALI reads malformed EXIF differently from Pillow, and ignores XMP.
                affine=False,
                hw_decoder_load=0.0,  # The hardware decoder would take part of each batch, and its pixels differ.
            )
            # Like Pillow, this resizes one side at a time and rounds to 8 bits in between. A single pass would not clip
            # the overshoot at hard edges, and black-and-white detail would be off by nearly 3 of 255.
            for source_name in ("intermediate_size", "uncropped_size"):
                size = fn.external_source(name=source_name, dtype=types.FLOAT)
                images = fn.resize(images, size=size, interp_type=interpolation, antialias=True)
            pipeline.set_outputs(images)
        pipeline.build()
        return pipeline

    def decode_batch(
        self, contents: list[bytes], headers: list[ImageHeader], target_sizes: list[Size], config: DecodeConfig
    ) -> list[Tensor] | None:
        """Returns uint8 [height, width, 3] on the device for each file in `contents`, or None if DALI rejects any."""
        pass_sizes = [
            _compute_pass_sizes(header, target_size, config)
            for header, target_size in zip(headers, target_sizes, strict=True)
        ]
        intermediate_sizes, uncropped_sizes = (np.array(sizes, np.float32) for sizes in zip(*pass_sizes, strict=True))
        files = [np.frombuffer(content, np.uint8) for content in contents]
        with self._lock:
            try:
                pipeline = self._pipelines.pop(config.filter, None) or self._build_pipeline(config.filter)
            except RuntimeError as error:
                raise DeviceError(f"DALI can't start on {self._device}: {error}\nUse --decoder pillow") from None
            try:
                (images,) = pipeline.run(
                    encoded=files, intermediate_size=intermediate_sizes, uncropped_size=uncropped_sizes
                )
            except RuntimeError:
                return None  # One bad file leaves the pipeline unusable, so it is not put back.
            self._pipelines[config.filter] = pipeline
            with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
                copies = [
                    _orient_and_crop(torch.from_dlpack(image), header, target_size)
                    for image, header, target_size in zip(images, headers, target_sizes, strict=True)
                ]
                synchronize_stream(self._device)  # DALI reuses its buffers as soon as they are released.
            return copies
