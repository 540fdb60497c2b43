"""Sending one answer: whole, or as server-sent events."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Send

from layerfeed.serving.http.admission import Place
from layerfeed.serving.http.encoding import event
from layerfeed.serving.http.errors import ApiError

UNREAD_SECONDS = 300.0
_PIECE_BYTES = 1 << 16  # uvicorn would buffer a larger one whole, where no limit counts it.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Responder:
    """A stream's headers go out with its first bytes, so an earlier error has its own status.

    Each method waits while the client's connection is full, and counts the unsent bytes in
    `place`. It raises `ClientDisconnect` if the client takes none for too long.
    """

    def __init__(self, send: Send, place: Place) -> None:
        self._send = send
        self._place = place
        self.is_streaming = False
        self.takes_an_error = True  # Not in the middle of a body or an event, nor after the end.

    async def send_whole(self, response: Response) -> None:
        await self._start(response.status_code, response.raw_headers)
        await self._send_body(bytes(response.body), is_last=True)

    async def send_events(self, data: bytes, *, are_last: bool = False) -> None:
        if not self.is_streaming:
            await self._start(200, _STREAM_HEADERS)
            self.is_streaming = True
        await self._send_body(data, is_last=are_last)

    async def send_error(self, error: ApiError) -> None:
        if self.is_streaming:
            await self.send_events(event(error.body()), are_last=True)
        else:
            await self.send_whole(error.response())

    async def _send_body(self, data: bytes, *, is_last: bool) -> None:
        self.takes_an_error = False
        self._place.add(len(data), "bytes")
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                stop = start + _PIECE_BYTES
                piece = {"body": data[start:stop], "more_body": stop < len(data) or not is_last}
                async with asyncio.timeout(UNREAD_SECONDS):
                    await self._send({"type": "http.response.body", **piece})
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            self._place.leave()
        self.takes_an_error = not is_last

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
