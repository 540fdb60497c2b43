"""The threads that turn bodies into rows."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from layerfeed.batch.rows import Work
from layerfeed.serving.http.bodies import Body, Parsed
from layerfeed.serving.service import Service

_SMALL_BYTES = 100_000
_FEW_ROWS = 64


class Parsers:
    """Tokenizing a large body takes seconds, so it has another thread than the small ones.

    Embeddings have a third. The first may wait for the store, and their tokenizer keeps the
    truncation of its latest call.
    """

    def __init__(self, service: Service, model_name: str) -> None:
        self._service = service
        self._model_name = model_name
        self._threads = {
            kind: ThreadPoolExecutor(1, f"layerfeed-parse-{kind}")
            for kind in ("small", "large", "embeddings")
        }

    def parse(self, body: Body) -> "asyncio.Future[tuple[Work[Any], Parsed]]":
        is_small = body.size <= _SMALL_BYTES and body.row_count <= _FEW_ROWS
        kind = "embeddings" if body.is_for_embeddings else "small" if is_small else "large"
        parsing = self._threads[kind].submit(body.parse, self._service, self._model_name)
        return asyncio.wrap_future(parsing)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)
