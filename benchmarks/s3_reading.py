"""Reading SmolLM2-1.7B from MinIO on loopback with no computing: throughput, CPU and the GIL.

Each client reads the model twice, since a streamer does so for every token, and the first read
also opens connections and touches new memory. Name "tls" or "plain" to run one part.
"""

import asyncio
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gil, harness
from benchmarks.harness import report, run_apart

CHUNK, IN_FLIGHT = 8 << 20, 16
ROUNDS = 3


class Figures(NamedTuple):
    speed: float  # In GB/s. The rest are for each GB.
    cpu: float
    gil_takes: float
    gil_cpu: float
    gil_wall: float


def twice(read: Callable[[], int]) -> list[Figures]:
    counter = gil.Gil()
    return [timed(read, counter), timed(read, counter)]


def timed(read: Callable[[], int], counter: gil.Gil) -> Figures:
    before, began, cpu = counter.held(), time.perf_counter(), time.process_time()
    size = read() / 1e9
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    held = [(now - then) / size for now, then in zip(counter.held(), before, strict=True)]
    return Figures(size / wall, cpu / size, *held)


async def read_in_chunks(size: int, get: Callable[[int, int], Awaitable[Any]]) -> int:
    """Read a file into buffers that are used again, as a streamer must."""

    async def read_share(number: int) -> None:
        buffer = memoryview(bytearray(CHUNK))
        for start in range(number * CHUNK, size, IN_FLIGHT * CHUNK):
            data = memoryview(await get(start, min(size, start + CHUNK)))
            buffer[: len(data)] = data

    await asyncio.gather(*map(read_share, range(IN_FLIGHT)))
    return size


def layerfeed(url: str) -> list[Figures]:
    from layerfeed import AutoModel
    from layerfeed.models.running.feed import runtime_of

    model = AutoModel.from_pretrained(url, device="cpu", host_memory="300MB")
    pipeline = runtime_of(model).pipeline
    recurring = [unit for unit in pipeline.units if unit.recurs]

    def read() -> int:
        with pipeline.lifecycle.turn(), pipeline.lifecycle.one_pass(None, whole=True):
            for unit in recurring:
                pipeline.lender.lend(unit)
        return sum(unit.stored_size for unit in recurring)

    return twice(read)


def runai(url: str) -> list[Figures]:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer

    def read() -> int:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{url}/model.safetensors")
            return sum(tensor.nbytes for _, tensor in streamer.get_tensors())

    return twice(read)


def s3fs(url: str) -> list[Figures]:
    from s3fs import S3FileSystem

    files = S3FileSystem(config_kwargs={"max_pool_connections": IN_FLIGHT})
    size = files.size(path := f"{url}/model.safetensors")

    read = partial(read_in_chunks, size, lambda start, end: files._cat_file(path, None, start, end))
    return twice(lambda: asyncio.run_coroutine_threadsafe(read(), files.loop).result())


def obstore(url: str) -> list[Figures]:
    from obstore.store import S3Store

    options: Any = {"allow_http": True}
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    store, name = S3Store.from_url(url, client_options=options), "model.safetensors"
    size = store.head(name)["size"]
    read = partial(
        read_in_chunks, size, lambda start, end: store.get_range_async(name, start=start, end=end)
    )
    return twice(lambda: asyncio.run(read()))


def compare(*, tls: bool) -> None:
    first: dict[str, list[Figures]] = defaultdict(list)
    second: dict[str, list[Figures]] = defaultdict(list)
    with harness.minio(tls=tls) as server:
        url = server.upload(harness.smollm("1.7B"))
        os.sync()  # Or the first contenders would share the cores with the disk.
        os.environ["LD_PRELOAD"] = gil.library()
        run_apart(gil.check)
        for contender in (layerfeed, obstore, s3fs, runai) * ROUNDS:
            figures = run_apart(contender, url, peer=contender is runai)
            first[contender.__name__].append(figures[0])
            second[contender.__name__].append(figures[1])
        del os.environ["LD_PRELOAD"]
    for name, runs in {"first": first, "second": second}.items():
        print(f"Over {'TLS' if tls else 'plain HTTP'}, the {name} read")
        report_medians(runs)


def report_medians(runs: dict[str, list[Figures]]) -> None:
    medians = {c: Figures(*map(statistics.median, zip(*r, strict=True))) for c, r in runs.items()}
    for contender, (speed, cpu, takes, gil_cpu, gil_wall) in medians.items():
        report(contender, f"{speed:.2f} GB/s, {cpu:.2f} CPU s/GB")
        held = f"{takes:.0f}, {gil_cpu:.3f} s, {gil_wall:.3f} s"
        report("  the GIL for each GB: takes, CPU time, wall time", held)
    ours = medians.pop("layerfeed")
    ratio = ours.speed / max(theirs.speed for theirs in medians.values())
    report("ours against the fastest of them", f"{ratio:.2f}x", "0.95x", ratio >= 0.95)
    for clock, seconds in {"CPU": ours.gil_cpu, "wall": ours.gil_wall}.items():
        report(f"our {clock} time with the GIL held", f"{seconds:.3f} s/GB", "0.1", seconds <= 0.1)


if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts({"tls": partial(compare, tls=True), "plain": partial(compare, tls=False)})
