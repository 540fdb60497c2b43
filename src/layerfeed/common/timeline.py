"""A bounded record of what each stage did when."""

import contextlib
import heapq
import json
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

STAGES = ("read", "cache", "decode", "transfer", "wait", "compute", "pass")
MOST_SPANS = 40_000


class Span(NamedTuple):
    """A stretch of time in which one stage worked on `size` bytes of something."""

    began: float
    ended: float
    stage: str
    name: str
    size: int


class Timeline:
    """The latest spans of work, for a trace. Any thread may add to it."""

    def __init__(self) -> None:
        self._spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self._origin = time.perf_counter()

    def add(self, stage: str, name: str, began: float, size: int = 0) -> None:
        """Record a span that ends now. `began` is a reading of `time.perf_counter`."""
        self._spans.append(Span(began, time.perf_counter(), stage, name, size))

    @contextlib.contextmanager
    def span(self, stage: str, name: str, size: int = 0) -> Iterator[None]:
        """Record the time that a block takes, unless it raises."""
        began = time.perf_counter()
        yield
        self.add(stage, name, began, size)

    def to_json(self) -> str:
        """The spans in the Trace Event format.

        Each stage shows as a process, and spans that overlap show as its threads, or lanes.
        """
        events: list[dict[str, object]] = [
            {"ph": "M", "name": kind, "pid": number, "args": args}
            for number, stage in enumerate(STAGES, 1)
            for kind, args in (
                ("process_name", {"name": stage}),
                ("process_sort_index", {"sort_index": number}),
            )
        ]
        lanes: dict[str, list[tuple[float, int]]] = {stage: [] for stage in STAGES}
        for span in sorted(self._spans.copy()):
            pid = STAGES.index(span.stage) + 1
            busy = lanes[span.stage]  # A heap of when each lane falls free, with its number.
            if busy and busy[0][0] <= span.began:
                _, lane = heapq.heappop(busy)
            else:
                lane = len(busy)
            heapq.heappush(busy, (span.ended, lane))
            events.append(
                {
                    "ph": "X",
                    "cat": span.stage,
                    "name": span.name,
                    "pid": pid,
                    "tid": pid * 1000 + lane,
                    "args": {"bytes": span.size},
                    "ts": (span.began - self._origin) * 1e6,
                    "dur": (span.ended - span.began) * 1e6,
                }
            )
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
