"""Rows with ragged endings in layerfeed, beside transformers, accelerate and llama.cpp."""

import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import harness, llama_cpp
from benchmarks.engine_rows import (
    BUDGET,
    UNUSED_TOKEN,
    WARM_UP_PROMPTS,
    Rows,
    ragged_rows,
    with_own_limits,
)
from benchmarks.harness import empty_page_cache, report, run_apart

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The batch sizes that each peer tries, as shares of all the rows.
IN_RAM_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
OFFLOADED_SHARES = (1 / 2, 1)
CONTINUOUS_SHARES = (1 / 4,)  # On a CPU, its attention costs the square of the batch size.
LLAMA_CPP_SHARES = (1 / 4, 1)
CONTINUOUS_TIMEOUT = 240
WARM_UP = Rows(WARM_UP_PROMPTS, [2] * len(WARM_UP_PROMPTS))


def one_batch(
    model: "PreTrainedModel", rows: Rows, after_token: Callable[[], None]
) -> tuple[float, list[list[int]]]:
    """The seconds and replies of a `generate` that learns of each row's end only as it comes.

    The time of `after_token` is left out.
    """
    import torch

    width = max(map(len, rows.prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in rows.prompts])
    starts = torch.tensor([width - len(prompt) for prompt in rows.prompts])
    mask = (torch.arange(width) >= starts[:, None]).long()
    ends = width + torch.tensor(rows.limits)
    pauses = []

    def has_ended(sequences: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        paused = time.perf_counter()
        after_token()
        pauses.append(time.perf_counter() - paused)
        return ends <= sequences.shape[1]

    began = time.perf_counter()
    sequences = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max(rows.limits),
        do_sample=False,
        stopping_criteria=[has_ended],
        eos_token_id=UNUSED_TOKEN,
        pad_token_id=UNUSED_TOKEN,
    )
    seconds = time.perf_counter() - began - sum(pauses)
    return seconds, [reply[reply != UNUSED_TOKEN].tolist() for reply in sequences[:, width:]]


def at_best_size(
    model: "PreTrainedModel",
    rows: Rows,
    sizes: list[int],
    after_token: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Run all the rows in batches of the size whose first batch promises the least time."""
    count = len(rows.prompts)
    one_batch(model, WARM_UP, after_token)
    firsts = {size: one_batch(model, rows.part(0, size), after_token) for size in sizes}
    estimates = {size: firsts[size][0] * math.ceil(count / size) for size in sizes}
    best = min(sizes, key=estimates.__getitem__)

    seconds, replies = firsts[best]
    for start in range(best, count, best):
        more_seconds, more_replies = one_batch(model, rows.part(start, best), after_token)
        seconds += more_seconds
        replies += more_replies
    return {"seconds": seconds, "replies": replies, "size": best, "estimates": estimates}


def in_ram(
    folder: str, prompts: list[list[int]], limits: list[int], sizes: list[int]
) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    return at_best_size(AutoModelForCausalLM.from_pretrained(folder), Rows(prompts, limits), sizes)


def offloaded(
    folder: str, prompts: list[list[int]], limits: list[int], sizes: list[int]
) -> dict[str, Any]:
    """The page cache is emptied after each token, or it would hold the model beyond the budget."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", max_memory={"cpu": BUDGET}, offload_folder=work
        )
        os.sync()
        rows = Rows(prompts, limits)
        return at_best_size(model, rows, sizes, lambda: empty_page_cache(folder, work))


def continuous(
    folder: str, prompts: list[list[int]], limits: list[int], size: int
) -> dict[str, Any]:
    """transformers' continuous batching, with the model in RAM and `size` rows at a time."""
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder)
    greedy = GenerationConfig(do_sample=False, eos_token_id=UNUSED_TOKEN)
    page_size = 32
    pages_in_a_row = math.ceil((max(map(len, prompts)) + max(limits)) / page_size)
    batching = ContinuousBatchingConfig(
        page_size=page_size,
        num_blocks=2 * len(prompts) * pages_in_a_row,  # It never has to wait for room.
        max_batch_tokens=256,
        max_requests_per_batch=size,
        auto_switch_to_flash=False,
    )

    def run(rows: Rows) -> list[list[int]]:
        requests = zip(rows.prompts, rows.limits, strict=True)
        names = [manager.add_request(ids, max_new_tokens=limit) for ids, limit in requests]
        replies = {}
        while len(replies) < len(names):
            result = manager.get_result(timeout=1)
            if result is None:
                if not manager.is_running():
                    raise RuntimeError("The manager has stopped.")
            elif result.error:
                raise RuntimeError(result.error)
            else:
                replies[result.request_id] = result.generated_tokens
        return [replies[name] for name in names]

    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:
        run(WARM_UP)
        began = time.perf_counter()
        replies = run(Rows(prompts, limits))
        return {"seconds": time.perf_counter() - began, "replies": replies}


def in_slots(path: Path, rows: Rows, slots: int) -> dict[str, Any]:
    """llama.cpp's parallel decoding, in which a waiting row takes each slot that comes free."""
    longest = max(map(len, rows.prompts)) + max(rows.limits)
    flags = ["--parallel", str(slots), "--ctx-size", str(slots * (longest + 1))]
    flags += ["--threads-http", str(len(rows.prompts) + 1)]
    flags += ["--cache-ram", "0"]  # No prompt comes twice, so saving their caches only costs time.

    def complete(ids: list[int], limit: int) -> list[int]:
        return server.complete(ids, limit, reuse=False)

    with llama_cpp.serving(path, *flags) as server, ThreadPoolExecutor(len(rows.prompts)) as pool:
        list(pool.map(complete, *WARM_UP))
        began = time.perf_counter()
        replies = list(pool.map(complete, *rows))
        return {"seconds": time.perf_counter() - began, "replies": replies}


def sizes_of(rows: Rows, shares: Sequence[float]) -> list[int]:
    return sorted({math.ceil(share * len(rows.prompts)) for share in shares})


def report_speed(name: str, rows: Rows, run: dict[str, Any]) -> float:
    """Print and return the tokens that a side kept for each second, prefill included."""
    rows.check(name, run["replies"])
    tokens = sum(rows.limits)
    speed = tokens / run["seconds"]
    report(name, f"{speed:.1f} tokens/s, {run['seconds']:.1f} s")
    for size, seconds in run.get("estimates", {}).items():
        report(f"  {size} at a time, judged by the first batch", f"{tokens / seconds:.1f} tokens/s")
    return speed


def try_continuous(size: str = "360M", count: int = 256, longest: int = 64) -> None:
    folder = harness.smollm(size)
    rows = ragged_rows(folder, count, longest)
    for at_once in sizes_of(rows, CONTINUOUS_SHARES):
        name = f"transformers' continuous batching, {at_once} at a time"
        try:
            run = run_apart(continuous, folder, *rows, at_once, timeout=CONTINUOUS_TIMEOUT)
        except subprocess.TimeoutExpired:
            report(name, f"not done in {CONTINUOUS_TIMEOUT} s")
        else:
            report_speed(name, rows, run)


def try_llama_cpp(size: str = "360M", count: int = 256, longest: int = 64) -> None:
    rows = ragged_rows(harness.smollm(size), count, longest)
    if not shutil.which("llama-server"):
        report("llama.cpp", "skipped, since `llama-server` is not on PATH")
        return
    path = llama_cpp.gguf("bf16", size)
    for slots in sizes_of(rows, LLAMA_CPP_SHARES):
        report_speed(f"llama.cpp in RAM, {slots} at a time", rows, in_slots(path, rows, slots))


def compare(peer: str, size: str = "360M", count: int = 256, longest: int = 64) -> None:
    """layerfeed runs on both sides of the peer, since the machine's speed drifts."""
    folder = harness.smollm(size)
    rows = ragged_rows(folder, count, longest)
    contender, place, shares, target = {
        "transformers": (in_ram, "RAM", IN_RAM_SHARES, 1),
        "accelerate": (offloaded, BUDGET, OFFLOADED_SHARES, 3),
    }[peer]

    def run_ours() -> float:
        run = run_apart(with_own_limits, folder, *rows)
        return report_speed(f"layerfeed in {BUDGET}", rows, run)

    before = run_ours()
    run = run_apart(contender, folder, *rows, sizes_of(rows, shares))
    theirs = report_speed(f"{peer} in {place}, {run['size']} at a time", rows, run)
    ratio = (before + run_ours()) / 2 / theirs
    report(f"  their mean against {peer}", f"{ratio:.2f}x", f"{target}x", ratio >= target)
