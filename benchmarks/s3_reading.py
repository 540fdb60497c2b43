"""Reading SmolLM2-1.7B from MinIO on loopback with no computing: throughput, CPU and the GIL.

Name "tls" or "plain" to run one part.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from benchmarks.gil import Gil
from benchmarks.harness import report, run_apart

CHUNK, IN_FLIGHT = 8 << 20, 16
ROUNDS = 5


class Figures(NamedTuple):
    speed: float  # GB/s.
    cpu: float  # Seconds per GB.
    gil: float  # Seconds per GB.


def timed(gil: Gil, read: Callable[[], int]) -> Figures:
    with gil.watch():
        began, cpu = time.perf_counter(), time.process_time()
        size = read() / 1e9
        wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    return Figures(size / wall, cpu / size, gil.share * wall / size)


async def read_in_chunks(size: int, get: Callable[[int, int], Awaitable[Any]]) -> int:
    """Read a file into buffers that are used again, as a streamer must."""

    async def read_share(number: int) -> None:
        buffer = memoryview(bytearray(CHUNK))
        for start in range(number * CHUNK, size, IN_FLIGHT * CHUNK):
            data = memoryview(await get(start, min(size, start + CHUNK)))
            buffer[: len(data)] = data

    await asyncio.gather(*map(read_share, range(IN_FLIGHT)))
    return size


def layerfeed(url: str) -> Figures:
    gil = Gil()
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

    return timed(gil, read)


def runai(url: str) -> Figures:
    gil = Gil()
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer

    def read() -> int:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{url}/model.safetensors")
            return sum(tensor.nbytes for _, tensor in streamer.get_tensors())

    return timed(gil, read)


def s3fs(url: str) -> Figures:
    gil = Gil()
    from s3fs import S3FileSystem

    files = S3FileSystem(config_kwargs={"max_pool_connections": IN_FLIGHT})
    size = files.size(path := f"{url}/model.safetensors")

    read = read_in_chunks(size, lambda start, end: files._cat_file(path, start=start, end=end))
    return timed(gil, lambda: asyncio.run_coroutine_threadsafe(read, files.loop).result())


def obstore(url: str) -> Figures:
    gil = Gil()
    from obstore.store import S3Store

    options: Any = {"allow_http": True}
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    store, name = S3Store.from_url(url, client_options=options), "model.safetensors"
    size = store.head(name)["size"]
    read = read_in_chunks(
        size, lambda start, end: store.get_range_async(name, start=start, end=end)
    )
    return timed(gil, lambda: asyncio.run(read))


def compare(*, tls: bool) -> None:
    runs: dict[Callable[..., Figures], list[Figures]] = {
        contender: [] for contender in (layerfeed, obstore, s3fs, runai)
    }
    with harness.minio(tls=tls) as server:
        url = server.upload(harness.smollm("1.7B"))
        os.sync()  # Or the first contenders would share the cores with the disk.
        for _ in range(ROUNDS):
            for contender, results in runs.items():
                results.append(run_apart(contender, url, peer=contender is runai))
    print("Over TLS" if tls else "Over plain HTTP")
    medians = {c: Figures(*map(statistics.median, zip(*r, strict=True))) for c, r in runs.items()}
    for contender, (speed, cpu, gil) in medians.items():
        report(contender.__name__, f"{speed:.2f} GB/s, {cpu:.2f} CPU s/GB, {gil:.3f} GIL s/GB")
    ours = medians.pop(layerfeed)
    ratio = ours.speed / max(theirs.speed for theirs in medians.values())
    report("ours against the fastest of them", f"{ratio:.2f}x", "0.95x", ratio >= 0.95)
    report("ours with the GIL held", f"{ours.gil:.3f} s/GB", "0.1 s/GB", ours.gil <= 0.1)


if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts({"tls": partial(compare, tls=True), "plain": partial(compare, tls=False)})
