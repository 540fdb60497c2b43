"""Sending one answer: whole, or as server-sent events."""

from starlette.responses import Response
from starlette.types import Send

from layerfeed.serving.http.encoding import event
from layerfeed.serving.http.errors import ApiError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Responder:
    """A stream's headers go out with its first bytes, so an earlier error has its own status.

    Each method waits for as long as the client's connection is full.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.is_streaming = False

    async def send_whole(self, response: Response) -> None:
        await self._start(response.status_code, response.raw_headers)
        await self._send({"type": "http.response.body", "body": response.body})

    async def send_events(self, data: bytes, *, are_last: bool = False) -> None:
        if not self.is_streaming:
            await self._start(200, _STREAM_HEADERS)
            self.is_streaming = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not are_last})

    async def send_error(self, error: ApiError) -> None:
        if self.is_streaming:
            await self.send_events(event(error.body()), are_last=True)
        else:
            await self.send_whole(error.response())

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
