"""SmolLM2-1.7B from a cold local disk in 700 MB: speed beside its limits and peers, and memory."""

import mmap
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, empty_page_cache, report, run_apart, seconds_per_token

BUDGET = 700_000_000
CHUNK = 8 << 20


def raw_read(path: str, threads: int) -> float:
    size = Path(path).stat().st_size
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read_share(number: int) -> None:
        pages = mmap.mmap(-1, CHUNK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        pages.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(number * CHUNK, size, threads * CHUNK):
            os.preadv(file, [pages], offset)

    def read_all() -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read_share, range(threads)))
        return time.perf_counter() - began

    return statistics.median(read_all() for _ in range(5))


def in_ram(folder: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    return decode(AutoModelForCausalLM.from_pretrained(folder), 12)


def ours(folder: str) -> dict[str, Any]:
    import psutil
    from transformers import LlamaForCausalLM  # noqa: F401 (imports are not the model's memory)

    from layerfeed import AutoModel

    process, resident = psutil.Process(), []
    before = process.memory_info().rss

    def after_token() -> None:
        empty_page_cache(folder)
        resident.append(process.memory_info().rss - before)

    empty_page_cache(folder)
    model = AutoModel.from_pretrained(folder, device="cpu", host_memory=BUDGET)
    run = decode(model, 50, after_token)
    peak = harness.peak_rss() - before
    return run | {"resident": resident, "peak": peak, "streamed": model.feed.stats().streamed_bytes}


def airllm(folder: str, work: str) -> dict[str, Any]:
    import torch
    from airllm import AutoModel

    model = AutoModel.from_pretrained(
        folder, device="cpu", dtype=torch.bfloat16, layer_shards_saving_path=work
    )
    os.sync()
    return decode(model, 6, lambda: empty_page_cache(folder, work))


def accelerate(folder: str, work: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto", max_memory={"cpu": BUDGET}, offload_folder=work
    )
    os.sync()
    return decode(model, 12, lambda: empty_page_cache(folder, work))


def main() -> None:
    harness.describe_machine()
    folder = harness.smollm("1.7B")
    weights = folder / "model.safetensors"
    os.sync()
    empty_page_cache(folder)
    read = min(run_apart(raw_read, weights, threads) for threads in (2, 4, 8))
    loaded = run_apart(in_ram, folder)
    run = run_apart(ours, folder)
    if run["tokens"][: len(loaded["tokens"])] != loaded["tokens"]:
        raise SystemExit("The tokens differ from those of transformers.")
    # Ours reads on while the cache is emptied, so that time counts against it.
    compute, speed = seconds_per_token(loaded), seconds_per_token(run)
    limit = max(read, compute)
    report("raw O_DIRECT read of the model", f"{read:.3f} s")
    report("transformers, in RAM", f"{compute:.3f} s/token")
    report("layerfeed", f"{speed:.3f} s/token")
    report("  against the limit", f"{speed / limit:.2f}x", "1.15x", speed <= 1.15 * limit)
    streamed = read * run["streamed"] / weights.stat().st_size
    report("  against a raw read of the streamed part alone", f"{speed / streamed:.2f}x")

    peak, drift = run["peak"] / 1e6, (run["resident"][-1] - run["resident"][4]) / 1e6
    report("  peak RSS growth", f"{peak:.0f} MB", "850 MB", peak <= BUDGET / 1e6 + 150)
    report("  RSS from token 5 to token 50", f"{drift:+.0f} MB", "flat", abs(drift) < 30)
    for peer, target in ((airllm, 8), (accelerate, 1.8)):
        theirs = run_apart(peer, folder, harness.WORK / f"{peer.__name__}-files", peer=True)
        seconds = seconds_per_token(theirs, count_pauses=False)
        figure = f"{seconds:.2f} s/token, {seconds / speed:.1f}x ours"
        report(peer.__name__, figure, f"{target}x", seconds >= target * speed)


if __name__ == "__main__":
    main()
