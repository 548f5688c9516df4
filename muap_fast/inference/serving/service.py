"""Turns a request's samples into predictions or errors, one for each sample."""

import asyncio
import io
import logging
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from PIL import Image
from starlette.exceptions import HTTPException

from muap_fast.inference.serving.admission import RETRY_HEADERS
from muap_fast.inference.serving.batcher import DynamicBatcher, Inputs, QueueFullError, Row
from muap_fast.inference.serving.samples import read_inputs

INTERNAL_ERROR = "the model failed on this sample; the server's log has the cause"
# Checking a small request takes less time than handing it to a thread.
MAX_INLINE_IMAGE_BYTES = 2**16

logger = logging.getLogger("uvicorn.error")


def make_example_inputs() -> tuple[str, bytes]:
    """Returns a complete sample that every model accepts."""
    file = io.BytesIO()
    Image.linear_gradient("L").convert("RGB").save(file, "JPEG")
    return "an example of a text", file.getvalue()


class PredictionService:
    """Runs `predictor` in `executor`, within the limits of the `ServerSettings` `settings`.

    `predictor` is that of `muap_fast.load` or of an export, and raises `input_error_type` for a bad sample.
    """

    def __init__(self, predictor: Any, input_error_type: type[Exception], executor: Executor, settings: Any) -> None:
        self.predictor = predictor
        self.settings = settings
        self.batcher = DynamicBatcher(predictor.predict, executor, settings.max_batch_size, settings.max_queue_size)
        self._input_error_type = input_error_type
        self._has_failed = False  # whether the last result of the model was an internal error

    def _check_samples(self, samples: Sequence[Any]) -> list[Inputs | str]:
        """Returns the inputs of each of the `RequestSample`s, or its error message."""
        results: list[Inputs | str] = []
        schema = self.predictor.extra_schema
        for sample in samples:
            try:
                results.append(read_inputs(sample, schema, self.settings.max_pixels, self.settings.max_characters))
            except ValueError as error:
                results.append(str(error))
        return results

    def _format_result(self, result: Row | Exception) -> Row:
        if isinstance(result, self._input_error_type):  # Its message refers to an index in a batch of one.
            return {"error": re.sub(r"^(image)s\[0\]|^(sample) 0", r"\1\2", str(result))}
        self._has_failed = isinstance(result, Exception)
        if isinstance(result, Exception):
            logger.error("The model failed on a sample.", exc_info=result)
            return {"error": INTERNAL_ERROR}
        return {name: value for name, value in result.items() if name != "id"}

    async def _run_model(self, inputs: Sequence[Inputs], options: Mapping[str, Any]) -> list[Row]:
        try:
            results = await self.batcher.submit_samples(inputs, options)
        except QueueFullError:
            detail = f"the queue of {self.settings.max_queue_size} samples has no room for {len(inputs)} more"
            raise HTTPException(503, detail, RETRY_HEADERS) from None
        return list(map(self._format_result, results))

    async def predict_samples(self, samples: Sequence[Any], options: Mapping[str, Any]) -> list[Row]:
        """Returns a row for each of the `RequestSample`s: its prediction under `options`, or its `id` and `error`."""
        try:
            self.predictor.decision_rule.with_options(**options)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        if sum(sample.byte_count for sample in samples) <= MAX_INLINE_IMAGE_BYTES:
            checked = self._check_samples(samples)
        else:
            checked = await asyncio.to_thread(self._check_samples, samples)
        rows = iter(await self._run_model([inputs for inputs in checked if not isinstance(inputs, str)], options))
        return [
            {"id": sample.id} | ({"error": inputs} if isinstance(inputs, str) else next(rows))
            for sample, inputs in zip(samples, checked, strict=True)
        ]

    async def check_health(self) -> bool:
        """Returns whether the model works. It runs only after an internal error, which may be permanent on a GPU."""
        if self._has_failed:
            await self._run_model([(*make_example_inputs(), {})], {})
        return not self._has_failed
