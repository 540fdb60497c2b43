"""The routes that run the model: one request, from its body to the end of its answer."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from layerfeed.batch.openai.completions import CompletionRequest
from layerfeed.batch.rows import Work
from layerfeed.serving.http import encoding
from layerfeed.serving.http.admission import Place, Queue, tokens_of
from layerfeed.serving.http.bodies import Body, Parsed, read_body
from layerfeed.serving.http.chunks import Chunks
from layerfeed.serving.http.errors import api_error, unavailable
from layerfeed.serving.http.flight import Flight
from layerfeed.serving.http.metrics import CLIENT_LEFT, STATUS, Metrics
from layerfeed.serving.http.parsers import Parsers
from layerfeed.serving.http.responder import Responder
from layerfeed.serving.service import Service

Result = TypeVar("Result")
KEEP_ALIVE_SECONDS = 10.0
_WRITERS = 2  # So that one large answer does not hold up every stream.


class Inference:
    """The ASGI endpoint for completions and embeddings. It tokenizes and decodes on threads."""

    def __init__(self, service: Service, model_name: str, queue: Queue, metrics: Metrics) -> None:
        self._queue = queue
        self._service = service
        self._metrics = metrics
        self._parsers = Parsers(service, model_name)
        self._writers = ThreadPoolExecutor(_WRITERS, "layerfeed-answer")
        self._is_stopping = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = Responder(send, Place(self._queue))
        try:
            await _unless(self._stopped(), self._serve(Request(scope, receive), responder))
        except ClientDisconnect:
            scope[STATUS] = CLIENT_LEFT
        except Exception as error:
            if not responder.takes_an_error:
                return
            told = api_error(error)
            scope[STATUS] = told.status
            with contextlib.suppress(ClientDisconnect):
                await responder.send_error(told)

    def stop(self) -> None:
        """Answer the requests in flight, and any later one, with a 503. Call it on the loop."""
        self._is_stopping.set()

    def close(self) -> None:
        self._parsers.close()
        self._writers.shutdown(wait=False, cancel_futures=True)

    async def _stopped(self) -> NoReturn:
        await self._is_stopping.wait()
        raise unavailable("The server is shutting down. Send the request again once it is back.")

    async def _serve(self, request: Request, responder: Responder) -> None:
        place = Place(self._queue)
        try:
            place.hold(1, "rows")  # A full queue refuses before the body is read.
            data = await read_body(request, place, self._queue.limits.body)
            body = Body(request.scope["path"], data)
            place.hold(body.row_count, "rows")
            await _unless(_client_left(request), self._run(body, place, responder))
        finally:
            place.leave()

    async def _run(self, body: Body, place: Place, responder: Responder) -> None:
        work, parsed = await self._parse(body, responder)
        rows = parsed.rows
        place.hold(tokens_of(rows), "tokens")
        if self._service.lasting_fault:
            raise unavailable(str(self._service.lasting_fault))

        def free() -> None:
            self._service.cancel(rows)
            place.leave()

        flight = Flight(rows, on_end=free)
        try:
            self._service.submit(work, rows, flight.listen)
            if body.is_stream and isinstance(parsed, CompletionRequest):
                await self._stream(parsed, flight, responder, has_usage=body.wants_usage)
            else:
                while not flight.has_ended:
                    await flight.wait_for_news()
                response = await self._write(_response, parsed, flight.results_in_order())
                await responder.send_whole(response)
        finally:
            free()
            cached = _cached_tokens(parsed)
            self._metrics.count_tokens(rows, prompt=parsed.prompt_tokens, cached=cached)

    async def _parse(self, body: Body, responder: Responder) -> tuple[Work[Any], Parsed]:
        parsing = self._parsers.parse(body)
        try:
            while body.is_stream and not parsing.done():
                await asyncio.wait([parsing], timeout=KEEP_ALIVE_SECONDS)
                if not parsing.done():
                    await responder.send_events(encoding.KEEP_ALIVE)
            return await parsing
        finally:
            parsing.cancel()

    async def _stream(
        self, parsed: CompletionRequest, flight: Flight, responder: Responder, *, has_usage: bool
    ) -> None:
        decoder = self._service.generating.decoder
        chunks = Chunks(parsed, decoder, uuid.uuid4().hex, has_usage=has_usage)
        clock = asyncio.get_running_loop().time
        deadline = clock() + KEEP_ALIVE_SECONDS
        has_ended = False
        while not has_ended:
            try:
                async with asyncio.timeout_at(deadline):
                    await flight.wait_for_news()
            except TimeoutError:
                events = encoding.KEEP_ALIVE
            else:
                has_ended = flight.has_ended
                events = await self._write(chunks.news, dict(flight.results))
            if not events and clock() >= deadline:  # Tokens come, but all are held back.
                events = encoding.KEEP_ALIVE
            if events:
                await responder.send_events(events)
                deadline = clock() + KEEP_ALIVE_SECONDS

        ending = encoding.DONE
        if has_usage:
            usage = parsed.usage(flight.results_in_order()) | _details(parsed)
            ending = chunks.usage(usage) + ending
        await responder.send_events(ending, are_last=True)

    async def _write(self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._writers.submit(function, *arguments))


def _response(parsed: Parsed, results: list[Any]) -> Response:
    body = parsed.response(uuid.uuid4().hex, results)
    if isinstance(parsed, CompletionRequest):
        body["usage"] |= _details(parsed)
    return encoding.json_response(body)


def _details(parsed: CompletionRequest) -> dict[str, Any]:
    return {"prompt_tokens_details": {"cached_tokens": _cached_tokens(parsed)}}


def _cached_tokens(parsed: Parsed) -> int:
    """The tokens of each prompt that none of its rows had to compute."""
    if not isinstance(parsed, CompletionRequest):
        return 0
    rows = parsed.rows
    replies = (rows[first : first + parsed.n] for first in range(0, len(rows), parsed.n))
    return sum(min(row.reused_tokens for row in each) for each in replies)


async def _client_left(request: Request) -> NoReturn:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def _unless(failure: Coroutine[Any, Any, NoReturn], work: Coroutine[Any, Any, None]) -> None:
    """Do the work, unless `failure` raises first."""
    working, failing = asyncio.create_task(work), asyncio.create_task(failure)
    try:
        done, _ = await asyncio.wait([working, failing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        failing.cancel()
        await asyncio.gather(working, failing, return_exceptions=True)
    (working if working in done else failing).result()
