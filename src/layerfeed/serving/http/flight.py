"""The rows of one request, as the event loop sees them while the engine runs them."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from layerfeed.batch.engines.interface import Update
from layerfeed.batch.rows import Row
from layerfeed.serving.http.errors import api_error


class Flight:
    """Keeps each row's result. New tokens only wake the request, which finds them in its rows.

    So nothing piles up for a client that does not read. `on_end` is called as soon as all rows
    have ended or one has failed, whatever the client is doing.
    """

    def __init__(self, rows: list[Row], on_end: Callable[[], None]) -> None:
        self.results: dict[Row, Any] = {}
        self._rows = rows
        self._on_end = on_end
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self._rows)

    def listen(self, update: Update[Any]) -> None:
        """Take an update on the engine's thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._note, update)

    async def wait_for_news(self) -> None:
        """Wait until some row has changed since the last call. It raises if one has failed."""
        await self._has_news.wait()
        self._has_news.clear()
        if self._error:
            raise api_error(self._error)

    def results_in_order(self) -> list[Any]:
        return [self.results[row] for row in self._rows]

    def _note(self, update: Update[Any]) -> None:
        if self._error:
            return
        if isinstance(update.result, Exception):
            self._error = update.result
        elif update.result is not None:
            self.results[update.row] = update.result
        self._has_news.set()
        if self._error or self.has_ended:
            self._on_end()
