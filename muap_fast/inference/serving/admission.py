"""ASGI middleware that bounds the memory and the time that unanswered requests hold."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

RETRY_HEADERS = {"Retry-After": "1"}


class AdmissionMiddleware:
    """Refuses a POST request before reading its body if `max_request_count` are in flight.

    A body that takes more than `read_timeout` seconds fails with status 408, so a stalled client frees its slot.
    """

    def __init__(self, app: ASGIApp, max_request_count: int, read_timeout: float) -> None:
        self._app = app
        self._max_request_count = max_request_count
        self._read_timeout = read_timeout
        self._request_count = 0

    def _add_deadline(self, receive: Receive) -> Receive:
        deadline: float | None = asyncio.get_running_loop().time() + self._read_timeout

        async def receive_before_deadline() -> Message:
            nonlocal deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"the body did not arrive within {self._read_timeout} seconds"
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if not message.get("more_body"):
                deadline = None  # Further calls only wait for a disconnection.
            return message

        return receive_before_deadline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif self._request_count >= self._max_request_count:
            content = {"detail": f"{self._request_count} requests are in flight, which is the limit"}
            await JSONResponse(content, 503, RETRY_HEADERS)(scope, receive, send)
        else:
            self._request_count += 1
            try:
                await self._app(scope, self._add_deadline(receive), send)
            finally:
                self._request_count -= 1
