"""Running the app with uvicorn, on a thread of its own."""

import asyncio
import contextlib
import socket
import threading
from typing import Self

import uvicorn

from layerfeed.serving.http.address import is_loopback, url_of
from layerfeed.serving.http.admission import Limits
from layerfeed.serving.http.app import App
from layerfeed.serving.service import Service

_LAST_ANSWERS_SECONDS = 2  # A client that reads nothing is cut off after this.
# Clients keep an idle connection for up to a minute. Closing it first may lose a request.
_IDLE_SECONDS = 75


class Server:
    """Answers on a listening socket from when it is made until it is closed.

    Off the main thread, uvicorn leaves signals to the caller.
    """

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        *,
        api_key: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.url = url_of(listener)
        is_local = is_loopback(listener.getsockname()[0])
        self._app = App(service, limits or Limits(), api_key=api_key, is_local=is_local)
        config = uvicorn.Config(
            self._app.asgi,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # The app logs its own faults, and a client's are not news.
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run, args=(listener,), name="layerfeed-http", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Answer the requests in flight with a 503, and stop listening. It waits for no pass."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._app.inference.stop)
        self._server.should_exit = True
        self._thread.join()
        self._app.inference.close()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))
