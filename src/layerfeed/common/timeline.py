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
    began: float
    ended: float
    stage: str
    name: str
    size: int


class Timeline:
    """Any thread may add to it. The oldest spans drop out."""

    def __init__(self) -> None:
        self._spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self._origin = time.perf_counter()

    def add(self, stage: str, name: str, began: float, size: int = 0) -> None:
        self._spans.append(Span(began, time.perf_counter(), stage, name, size))

    @contextlib.contextmanager
    def span(self, stage: str, name: str, size: int = 0) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add(stage, name, began, size)

    def to_json(self) -> str:
        """The Trace Event format. Each stage is a process, with a thread for each overlap."""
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
            busy, pid = lanes[span.stage], STAGES.index(span.stage) + 1
            lane = heapq.heappop(busy)[1] if busy and busy[0][0] <= span.began else len(busy)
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
