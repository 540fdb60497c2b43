"""What `/metrics` shows, in Prometheus' format."""

import time
from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerfeed.batch.rows import Row
from layerfeed.serving.http.admission import Queue
from layerfeed.serving.service import Service

STATUS = "layerfeed.status"
"""The key in a request's scope for how it ended, which may not be what its headers said."""
CLIENT_LEFT = 499  # As nginx counts it.
_SECONDS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000)


class Metrics:
    """Each server has a registry of its own."""

    def __init__(self, service: Service, queue: Queue) -> None:
        self._service = service
        self._queue = queue
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "layerfeed_requests",
            "Ended requests.",
            ("route", "status"),
            registry=registry,
        )
        self._seconds = Histogram(
            "layerfeed_request_seconds",
            "The time from a request's headers to the end of its answer.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )
        self._prompt, self._cached, self._computed, self._new = (
            Counter(f"layerfeed_{kind}_tokens", about, registry=registry)
            for kind, about in (
                ("prompt", "Tokens in the prompts of requests that have ended."),
                ("cached", "Tokens of prompts that were found in the prefix cache."),
                ("computed", "Tokens that went through the model."),
                ("new", "Tokens that were generated."),
            )
        )
        registry.register(self)
        ProcessCollector(registry=registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def count_tokens(self, rows: list[Row], *, prompt: int, cached: int) -> None:
        self._prompt.inc(prompt)
        self._cached.inc(cached)
        self._computed.inc(sum(row.computed_tokens for row in rows))
        self._new.inc(sum(len(row.progress.token_ids) for row in rows))

    def collect(self) -> Iterator[Metric]:
        """The numbers that are kept elsewhere."""
        stats = self._service.model.feed.stats()
        held = self._queue.held
        for name, about, level in (
            ("active_rows", "Rows that the engine has.", self._service.active_rows),
            ("queue_rows", "Rows that count against the queue's limit.", held["rows"]),
            ("queue_tokens", "Tokens that count against the queue's limit.", held["tokens"]),
        ):
            yield GaugeMetricFamily(f"layerfeed_{name}", about, level)
        for name, about, total in (
            ("passes", "Passes over the weights.", stats.passes),
            ("read_bytes", "Bytes of weights that were read.", stats.bytes_read),
            ("read_retries", "Reads that were tried again.", stats.retries),
            ("stall_seconds", "The time that computing has waited for reads.", stats.stall_seconds),
        ):
            yield CounterMetricFamily(f"layerfeed_{name}", about, total)


class Counting:
    """Middleware that counts each request under one of `routes`, or else as "other"."""

    def __init__(self, app: ASGIApp, *, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def note_status(message: Message) -> None:
            if "status" in message:
                scope[STATUS] = message["status"]
            await send(message)

        began = time.perf_counter()
        try:
            await self._app(scope, receive, note_status)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.count_request(route, scope.get(STATUS, 500), time.perf_counter() - began)
