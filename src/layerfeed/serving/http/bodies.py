"""The body of a request that runs the model: reading it, and the fields that only a server has."""

import asyncio
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from layerfeed.batch.openai import completions, embeddings
from layerfeed.batch.openai.completions import CompletionRequest
from layerfeed.batch.openai.embeddings import EMBEDDINGS, EmbeddingRequest
from layerfeed.batch.rows import Work
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.serving.http.admission import Place
from layerfeed.serving.http.encoding import fields_of
from layerfeed.serving.http.errors import ApiError
from layerfeed.serving.service import Service

Parsed = CompletionRequest | EmbeddingRequest
# The engine looks for each stop after every token, while the other requests wait.
_MOST_STOPS = 64
_LONGEST_STOP = 256
_LONGEST_NAME = 1024
SILENT_SECONDS = 60.0  # A client that has vanished in its body would keep its place for ever.


async def read_body(request: Request, place: Place, most: int) -> bytearray:
    """The bytes of a body. It raises as soon as there are known to be too many."""
    _check_size(int(request.headers.get("content-length", 0)), most)
    data = bytearray()
    clock = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(SILENT_SECONDS) as timeout:
            async for piece in request.stream():
                timeout.reschedule(clock() + SILENT_SECONDS)
                data += piece
                _check_size(len(data), most)
                place.hold(len(data), "bytes")
    except TimeoutError:
        message = f"Nothing of the body has come for {SILENT_SECONDS:g} seconds. Send it again."
        raise ApiError(408, "body_timeout", message, {"Connection": "close"}) from None
    return data


class Body:
    """What is known of a request before it is tokenized. Making it raises for a bad one."""

    def __init__(self, url: str, data: bytearray) -> None:
        self._url = url
        self._fields = fields_of(data)
        self.size = len(data)
        self.is_for_embeddings = url == EMBEDDINGS
        self.is_stream = self.wants_usage = False
        if len(str(self._fields.get("model"))) > _LONGEST_NAME:  # Every chunk repeats it.
            raise OptionError(f'"model" has over {_LONGEST_NAME:,} characters. Shorten it.')
        if self.is_for_embeddings:
            self.row_count = embeddings.row_count(self._fields)
            return
        self.row_count = completions.row_count(url, self._fields)
        self.is_stream = _flag(self._fields.pop("stream", None), "stream")
        self.wants_usage = _wants_usage(self._fields.pop("stream_options", {}))
        _check_stops(self._fields.get("stop"))

    def parse(self, service: Service, model_name: str) -> tuple[Work[Any], Parsed]:
        """The request with its rows, and the work to do on them. This may take seconds."""
        if self.is_for_embeddings:
            embedding = service.embedding
            return embedding, embeddings.parse_request(embedding, self._fields, model_name)
        work = service.generating
        return work, completions.parse_request(service.encoder, self._url, self._fields, model_name)


def _check_size(size: int, most: int) -> None:
    if size > most:
        message = f"The body is over the limit of {format_size(most)}. Send less in one request."
        raise ApiError(413, "body_too_large", message)


def _flag(value: object, name: str) -> bool:
    if value is None or isinstance(value, bool):
        return bool(value)
    raise OptionError(f'"{name}" must be true or false.')


def _wants_usage(options: object) -> bool:
    if not isinstance(options, Mapping):
        raise OptionError('"stream_options" must be an object, such as {"include_usage": true}.')
    for name, value in options.items():
        if value and name != "include_usage":
            raise OptionError(f"{name[:50]!r} in stream_options is not supported. Remove it.")
    return _flag(options.get("include_usage"), "include_usage")


def _check_stops(given: object) -> None:
    stops = given if isinstance(given, list) else [given]
    longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
    if len(stops) > _MOST_STOPS or longest > _LONGEST_STOP:
        raise OptionError(
            f'"stop" takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters. '
            "Give fewer or shorter ones."
        )
