"""The HTTP API: its routes, its schemas and its status codes."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, HTTPException, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, create_model

from muap_fast.inference.serving.admission import AdmissionMiddleware
from muap_fast.inference.serving.samples import IMAGE_FORMATS, RequestSample
from muap_fast.inference.serving.service import INTERNAL_ERROR

MAX_REPORTED_ERRORS = 5
MAX_ERROR_LENGTH = 200
CLIENT_CLOSED_STATUS = 499  # Only the access log shows it.
_STRICT_CONFIG = ConfigDict(extra="forbid", strict=True)


class Sample(BaseModel):
    """A text, an image, or both."""

    model_config = _STRICT_CONFIG
    id: str | int | None = Field(None, description="Returned with the prediction. The default is the sample's index.")
    text: str | None = None
    image: str | None = Field(None, description="The file's content in base64, or a data URL. Never a path or a link.")
    columns: dict[str, str | bool | int | float | None] = Field(
        {}, description="The cells of the columns that /info lists. An image is as `image`. An omitted cell is missing."
    )


class DecisionOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    top_k: int | None = Field(None, description="Give the likeliest labels instead of each label's probability.")
    target_precision: float | None = Field(None, description="Abstain to reach this precision, as on validation.")
    min_confidence: float | None = Field(None, description="Abstain below this confidence.")


class Prediction(BaseModel):
    """Also has `p_<label>` for each label or, under `top_k`, `top<rank>_label` and `top<rank>_probability`."""

    model_config = ConfigDict(extra="allow")
    id: str | int
    prediction: str | list[str] | None = Field(description="A list in a multi-label task. Null if the model abstains.")
    case: str = Field(description="`complete`, or what is missing, as in `text_missing` or `text+features_missing`")
    confidence: float
    abstained: bool = Field(False, description="Present only if the model may abstain.")


class SampleError(BaseModel):
    id: str | int
    error: str


class Predictions(BaseModel):
    predictions: list[Prediction | SampleError] = Field(description="One for each sample, in the request's order.")


class RequestError(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    waiting_samples: int


class ModelInfo(BaseModel):
    labels: list[str]
    multilabel: bool
    feature_columns: list[str]
    extra_image_columns: list[str]
    image_formats: list[str]
    limits: dict[str, int]


_PREDICTION_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Predictions, "description": "At least one sample has a prediction."},
    408: {"model": RequestError, "description": "The body arrived too slowly."},
    413: {"description": "The request has too many bytes or samples."},
    422: {"model": Predictions | RequestError, "description": "The request, or each of its samples, is invalid."},
    500: {"model": Predictions, "description": "The model failed, and no sample has a prediction."},
    503: {"model": RequestError, "description": "The queue is full. Retry later."},
}


def _make_response(content: Any, status_code: int) -> Response:
    """Escapes all but ASCII, because a request's id may have an unpaired surrogate, which UTF-8 can't encode."""
    return Response(json.dumps(content), status_code, media_type="application/json")


async def _describe_validation_error(_request: Request, error: Exception) -> Response:
    """FastAPI's own response would repeat the input, with its images."""
    assert isinstance(error, RequestValidationError)
    errors = error.errors()[:MAX_REPORTED_ERRORS]
    messages = [f"{'.'.join(map(str, entry['loc']))[:MAX_ERROR_LENGTH]}: {entry['msg']}" for entry in errors]
    is_too_large = any(entry["type"] == "too_long" for entry in errors)
    return _make_response({"detail": "; ".join(messages)}, 413 if is_too_large else 422)


async def _answer_request(
    service: Any, request: Request, samples: Sequence[RequestSample], options: DecisionOptions
) -> Response:
    """If the client disconnects first, its samples leave the queue, so that an overloaded server recovers."""
    prediction = asyncio.ensure_future(service.predict_samples(samples, options.model_dump(exclude_none=True)))
    disconnection = asyncio.ensure_future(request.receive())  # The body has been read, so no other message can come.
    try:
        await asyncio.wait([prediction, disconnection], return_when=asyncio.FIRST_COMPLETED)
        if not prediction.done():
            return Response(status_code=CLIENT_CLOSED_STATUS)
    finally:
        prediction.cancel()
        disconnection.cancel()
    rows = prediction.result()
    errors = [row["error"] for row in rows if "error" in row]
    failure_status = 500 if INTERNAL_ERROR in errors else 422
    return _make_response({"predictions": rows}, 200 if len(errors) < len(rows) else failure_status)


async def _read_upload(file: UploadFile | None) -> bytes | None:
    """A form sends an empty part without a file name if no file was chosen."""
    return await file.read() if file and (file.filename or file.size) else None


def create_app(service: Any) -> FastAPI:
    """Returns the application for the `PredictionService` `service`."""
    settings = service.settings
    max_samples = settings.max_request_samples
    app = FastAPI(
        title="muap-fast",
        summary="Classifies an image with its text, or either alone.",
        version="1",
        redoc_url=None,
        max_body_size=settings.max_request_bytes,
        form_limits={"max_part_size": settings.max_request_bytes},
        exception_handlers={RequestValidationError: _describe_validation_error},
    )
    app.add_middleware(AdmissionMiddleware, settings.max_queue_size, settings.read_timeout)
    sample_list = list[Sample], Field(min_length=1, max_length=max_samples, fail_fast=True)
    body_type: Any = create_model("Samples", __config__=_STRICT_CONFIG, samples=sample_list)

    @app.post("/predict", responses=_PREDICTION_RESPONSES)
    async def predict_json(request: Request, body: body_type, options: Annotated[DecisionOptions, Query()]) -> Response:
        """Classifies samples in JSON."""
        samples = [
            RequestSample(str(index) if sample.id is None else sample.id, sample.text, sample.image, sample.columns)
            for index, sample in enumerate(body.samples)
        ]
        return await _answer_request(service, request, samples, options)

    @app.post("/predict/upload", responses=_PREDICTION_RESPONSES)
    async def predict_upload(
        request: Request,
        options: Annotated[DecisionOptions, Query()],
        text: Annotated[list[str], Form(default_factory=list, max_length=max_samples)],
        image: Annotated[list[UploadFile], File(default_factory=list, max_length=max_samples)],
    ) -> Response:
        """Classifies samples in a form. Repeated fields `text` and `image` are paired in order."""
        if (await request.form()).keys() - {"text", "image"} or not (text or image):
            raise HTTPException(422, "the form must have the field text, the field image or both, and no other")
        if text and image and len(text) != len(image):
            raise HTTPException(422, f"the form has {len(text)} texts and {len(image)} images, which can't be paired")
        samples = [
            RequestSample(str(index), sample_text, await _read_upload(file))
            for index, (sample_text, file) in enumerate(zip_longest(text, image))
        ]
        return await _answer_request(service, request, samples, options)

    @app.get("/health", responses={503: {"model": RequestError, "description": "The model fails on a valid sample."}})
    async def get_health() -> Health:
        """Answers without waiting for the queue, unless the model's last result was an internal error."""
        if not await service.check_health():
            raise HTTPException(503, "the model fails on a valid sample")
        return Health(status="ok", waiting_samples=service.batcher.count_waiting_samples())

    @app.get("/info")
    async def get_info() -> ModelInfo:
        """Gives the model's labels and the server's limits."""
        rule = service.predictor.decision_rule
        limits = {name: value for name, value in asdict(settings).items() if name not in ("host", "port")}
        return ModelInfo(
            labels=list(rule.labels),
            multilabel=rule.multilabel,
            feature_columns=list(service.predictor.extra_schema.feature_names),
            extra_image_columns=list(service.predictor.extra_schema.image_columns),
            image_formats=list(IMAGE_FORMATS),
            limits=limits | {"max_samples": max_samples},
        )

    return app
