"""Prefill and batches on a CPU without native bf16. Any other is limited to AVX2 for the run."""

import os
import statistics
import threading
import time
import timeit
from typing import Any

from benchmarks import harness
from benchmarks.harness import empty_page_cache, report, run_apart

ONLY_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
PROMPTS, LENGTH, NEW = 64, 24, 16


def token_ids(*shape: int) -> Any:
    import torch

    return torch.randint(1000, 40000, shape, generator=torch.Generator().manual_seed(0))


def prefill(folder: str, streamed: bool) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    from layerfeed import AutoModel

    if streamed:
        model = AutoModel.from_pretrained(folder, device="cpu", host_memory="700MB")
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(token_ids(1, 1))
        ids = token_ids(1, 256)
        times = timeit.repeat(lambda: model(ids, logits_to_keep=1), number=1, repeat=5)
    return statistics.median(times)


def timed(work: Any, rows: int, *folders: str) -> dict[str, float]:
    """The page cache is emptied all the while, so that no pass finds the last one's reads."""
    done = threading.Event()

    def keep_cold() -> None:
        while not done.wait(0.25):
            empty_page_cache(*folders)

    os.sync()
    empty_page_cache(*folders)
    threading.Thread(target=keep_cold, daemon=True).start()
    began = time.perf_counter()
    work()
    done.set()
    return {"speed": rows * NEW / (time.perf_counter() - began), "peak": harness.peak_rss()}


def ours(folder: str, budget: int) -> dict[str, float]:
    from layerfeed import AutoModel, generate_batch

    model = AutoModel.from_pretrained(folder, device="cpu", host_memory=budget)
    ids, options = token_ids(PROMPTS, LENGTH), {"max_new_tokens": NEW, "min_new_tokens": NEW}
    return timed(lambda: generate_batch(model, ids, **options), PROMPTS, folder)


def peer(name: str, folder: str, work: str, rows: int) -> dict[str, float]:
    """One batch stands for all, which would each take as long."""
    import torch

    if name == "AirLLM":
        from airllm import AutoModel

        options = {"device": "cpu", "dtype": torch.bfloat16, "layer_shards_saving_path": work}
        model = AutoModel.from_pretrained(folder, **options)
    else:
        from transformers import AutoModelForCausalLM

        options = {"device_map": "auto", "max_memory": {"cpu": "200MB"}, "offload_folder": work}
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    ids, options = token_ids(rows, LENGTH), {"max_new_tokens": NEW, "min_new_tokens": NEW}
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "use_cache": True}
    return timed(lambda: model.generate(ids, **options), rows, folder, work)


def compare_prefill() -> None:
    loaded, streamed = (run_apart(prefill, harness.smollm("1.7B"), each) for each in (False, True))
    report("256-token prefill, 1.7B: transformers in RAM", f"{loaded:.1f} s")
    report(
        "  layerfeed in 700 MB",
        f"{streamed:.1f} s, {loaded / streamed:.1f}x",
        "4x",
        loaded >= 4 * streamed,
    )


def compare_batches() -> None:
    folder, best = harness.smollm("360M"), {}
    for name in ("AirLLM", "accelerate"):
        for rows in (16, 64):
            run = run_apart(peer, name, folder, harness.WORK / f"{name}-360M", rows, peer=True)
            report(
                f"{name}, {rows} prompts at once",
                f"{run['speed']:.1f} tokens/s, {run['peak'] / 1e6:.0f} MB",
            )
            best[name] = max(best.get(name, run), run, key=lambda each: each["speed"])
    run = run_apart(ours, folder, 50_000_000)
    least = min(each["peak"] for each in best.values())
    figure = f"{run['speed']:.1f} tokens/s, {run['peak'] / 1e6:.0f} MB"
    report("layerfeed, 64 prompts", figure, "their memory", run["peak"] <= least * 1.02)
    for name, theirs in best.items():
        gain = run["speed"] / theirs["speed"]
        report(f"  against {name}", f"{gain:.1f}x", "3x", gain >= 3)


def main() -> None:
    harness.describe_machine()
    os.environ.update(ONLY_AVX2)
    harness.run_parts({"prefill": compare_prefill, "batches": compare_batches})


if __name__ == "__main__":
    main()
