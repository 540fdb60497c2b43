"""MinIO over a shaped link: how full a fast one stays, and that a slow one causes no retries.

Name "fast" or "slow" to run one part.
"""

import itertools
import math
from collections import Counter
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

RATE = 400e6
SLOW_RATE = 500e3
SLOW_RANGES, SLOW_RANGE_BYTES, SLOW_IN_FLIGHT = 48, 1 << 20, 16
LOOKUP_BYTES = 960 * 2  # One row of the embedding.


def ours(url: str) -> dict[str, Any]:
    from layerfeed import AutoModel

    return decode(AutoModel.from_pretrained(url, device="cpu", host_memory="300MB"), 20)


def read_twice(requests: list[range], passes: int) -> int:
    """Bytes in chunks that overlap another, or that were asked for more often than once a pass."""
    counts = Counter(wanted for wanted in requests if len(wanted) > LOOKUP_BYTES)
    chunks = sorted(counts, key=lambda wanted: wanted.start)
    overlap = sum(max(0, a.stop - b.start) for a, b in itertools.pairwise(chunks))
    # The start of the pass after the last is read ahead.
    return overlap + sum(len(chunk) * max(0, counts[chunk] - passes - 1) for chunk in chunks)


def fast() -> None:
    with harness.minio() as server, harness.shaped(server, RATE) as link:
        url = server.upload(harness.smollm("360M"))
        run = run_apart(ours, url)
    start, end = run["done"][1], run["done"][-1]
    sent = link.bytes_between(start, end)
    full = sent / (end - start) / RATE
    per_token = sent / (len(run["done"]) - 2)
    report("layerfeed", f"{seconds_per_token(run):.2f} s/token")
    report("  link in use", f"{full:.1%}", "90%", full >= 0.9)
    report("  bytes per token", f"{per_token / 1e6:.0f} MB")
    requests = [wanted for name, wanted in link.ranges if name.endswith(b".safetensors")]
    twice = read_twice(requests, len(run["done"]))
    report("  bytes read twice in a pass", str(twice), "0", twice == 0)


def read_ranges(url: str) -> int:
    """Read as many ranges at once as the reader does at first, and return the retries."""
    from layerfeed.storage.location import Location
    from layerfeed.storage.loop import StoreLoop

    loop = StoreLoop(Location(url))
    file = loop.run(loop.store.stat("model.safetensors"))
    reads = (
        loop.store.read_into(file, offset, memoryview(bytearray(SLOW_RANGE_BYTES)))
        for offset in range(0, SLOW_RANGES * SLOW_RANGE_BYTES, SLOW_RANGE_BYTES)
    )
    list(loop.in_order(reads, SLOW_IN_FLIGHT))
    return loop.store.retries


def slow() -> None:
    with harness.minio() as server, harness.shaped(server, SLOW_RATE) as link:
        retries = run_apart(read_ranges, server.upload(harness.smollm("135M")))
    extra = link.bytes_between(0, math.inf) / (SLOW_RANGES * SLOW_RANGE_BYTES) - 1
    report("500 kB/s", f"{retries} retries, {extra:.1%} more bytes", "0", retries == 0)


if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts({"fast": fast, "slow": slow})
