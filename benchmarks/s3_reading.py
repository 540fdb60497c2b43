"""Reading SmolLM2-1.7B from MinIO on loopback with no computing: throughput and CPU cost."""

import asyncio
import os
import statistics
import time
from collections.abc import Callable

from benchmarks import harness
from benchmarks.harness import report, run_apart

CHUNK, IN_FLIGHT = 8 << 20, 16


def timed(read: Callable[[], int]) -> tuple[float, float]:
    """GB/s, and CPU seconds per GB."""
    wall, cpu = time.perf_counter(), time.process_time()
    size = read() / 1e9
    return size / (time.perf_counter() - wall), (time.process_time() - cpu) / size


def layerfeed(url: str) -> tuple[float, float]:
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

    return timed(read)


def runai(url: str) -> tuple[float, float]:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer

    def read() -> int:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"{url}/model.safetensors")
            return sum(tensor.nbytes for _, tensor in streamer.get_tensors())

    return timed(read)


def s3fs(url: str) -> tuple[float, float]:
    from s3fs import S3FileSystem

    files = S3FileSystem(config_kwargs={"max_pool_connections": IN_FLIGHT})
    size = files.size(path := f"{url}/model.safetensors")

    async def read_share(number: int) -> None:
        buffer = memoryview(bytearray(CHUNK))
        for start in range(number * CHUNK, size, IN_FLIGHT * CHUNK):
            data = await files._cat_file(path, start=start, end=min(size, start + CHUNK))
            buffer[: len(data)] = data

    async def read() -> int:
        await asyncio.gather(*map(read_share, range(IN_FLIGHT)))
        return size

    return timed(lambda: asyncio.run_coroutine_threadsafe(read(), files.loop).result())


def main() -> None:
    harness.describe_machine()
    runs: dict[Callable[..., object], list[list[float]]] = {layerfeed: [], runai: [], s3fs: []}
    with harness.minio() as server:
        url = server.upload(harness.smollm("1.7B"))
        for _ in range(3):
            for contender, results in runs.items():
                results.append(run_apart(contender, url, peer=contender is runai))
    medians = {c: [*map(statistics.median, zip(*r, strict=True))] for c, r in runs.items()}
    speed, cpu = medians.pop(layerfeed)
    report("layerfeed", f"{speed:.2f} GB/s, {cpu:.2f} CPU s/GB", "0.8 CPU s/GB", cpu <= 0.8)
    for (peer, (theirs, their_cpu)), target in zip(medians.items(), (1, 1.5), strict=True):
        report(peer.__name__, f"{theirs:.2f} GB/s, {their_cpu:.2f} CPU s/GB")
        report(
            "  ours against it", f"{speed / theirs:.2f}x", f"{target}x", speed >= target * theirs
        )


if __name__ == "__main__":
    main()
