"""`plan` against the real run.

Name some of `CASES` on the command line to run them alone. The first run also downloads, packs
and quantizes the models.
"""

import contextlib
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import experts, harness, quantized
from benchmarks.harness import decode, report, run_apart, seconds_per_token
from benchmarks.light_server import serving
from benchmarks.shaped_link import ShapedLink

ROUNDS = int(os.environ.get("LAYERFEED_BENCH_ROUNDS", "3"))
# Rows, prompt tokens and new tokens: mostly prompts, mostly wide decoding, and mostly reading.
JOBS = [(16, 256, 4), (128, 12, 16), (8, 32, 32)]


def packed(folder: Path) -> Path:
    from layerfeed import pack

    copy = folder.with_name(f"{folder.name}-packed")
    if not (copy / "layerfeed-pack.json").exists():
        pack(folder, copy)
        os.sync()
    return copy


def plan_and_run(source: str, count: int, options: dict[str, Any]) -> dict[str, Any]:
    from layerfeed import AutoModel, plan

    began = time.perf_counter()
    planned = plan(source, device="cpu", **options)
    planning = time.perf_counter() - began
    model = AutoModel.from_pretrained(source, device="cpu", **options)
    prompt = harness.PROMPT_IDS
    if hasattr(model.config, "num_local_experts"):  # Its routing depends on the text.
        chat: Any = model.tokenizer.apply_chat_template(experts.CHAT, add_generation_prompt=True)
        prompt = chat["input_ids"]
    read: list[int] = []
    run = decode(model, count, lambda: read.append(model.feed.stats().bytes_read), prompt)
    return {
        "planning": planning,
        "plan": asdict(planned),
        "seconds": seconds_per_token(run),
        "bytes": (read[-1] - read[1]) / (count - 2),
    }


def error_of(found: dict[str, Any]) -> float:
    return found["plan"]["seconds_per_token"] / found["seconds"] - 1


def check(name: str, source: object, count: int, **options: Any) -> None:
    """Report the round whose error is the median."""
    rounds = [run_apart(plan_and_run, source, count, options) for _ in range(ROUNDS)]
    rounds.sort(key=error_of)
    found = rounds[ROUNDS // 2]
    plan, error = found["plan"], error_of(found)
    figure = f"{plan['seconds_per_token']:.2f}, {found['seconds']:.2f} s/token: {error:+.0%}"
    report(f"{name}: planned, real", figure, "25%", abs(error) <= 0.25)
    report("  the errors of all rounds", ", ".join(f"{error_of(each):+.0%}" for each in rounds))
    sizes = f"{plan['bytes_per_token'] / 1e6:.0f}, {found['bytes'] / 1e6:.0f} MB/token"
    link = f"{plan['link_bytes_per_second'] / 1e6:.0f} MB/s"
    report(f"  {plan['bottleneck']}, {link}, planned in {found['planning']:.0f} s", sizes)


@contextlib.contextmanager
def over_a_link(
    folder: Path, rate: float, connection_rate: float = 50e6, latency: float = 0.03
) -> Iterator[str]:
    with serving(folder) as server, ShapedLink(server.port, rate, connection_rate, latency) as link:
        yield link.url


def from_s3(name: str, folder: Path, **options: Any) -> None:
    with (
        tempfile.TemporaryDirectory(dir=harness.WORK) as cache_dir,
        harness.minio() as server,
    ):
        url = server.upload(folder)
        os.sync()
        with harness.shaped(server, 400e6):
            check(name, url, 6, cache_dir=cache_dir, **options)


def local(budget: str, count: int) -> None:
    check(f"Local, 1.7B in {budget}", harness.smollm("1.7B"), count, host_memory=budget)


def local_packed() -> None:
    check("Local packed, 360M in 300MB", packed(harness.smollm("360M")), 10, host_memory="300MB")


def s3() -> None:
    from_s3("S3, 360M in 300MB", harness.smollm("360M"), host_memory="300MB")


def s3_packed() -> None:
    from_s3("S3 packed, 360M in 300MB", packed(harness.smollm("360M")), host_memory="300MB")


def s3_cached(size: str) -> None:
    name = f"S3, 360M in 100MB, {size} cached"
    from_s3(name, harness.smollm("360M"), host_memory="100MB", disk_cache=size)


def local_nf4() -> None:
    check("Local, 1.7B NF4 in 300MB", quantized.checkpoint("NF4"), 16, host_memory="300MB")


def remote_nf4() -> None:
    with over_a_link(quantized.checkpoint("NF4"), 400e6) as url:
        check("400 MB/s, 1.7B NF4 in 300MB", url, 5, host_memory="300MB")


def granite() -> None:
    with over_a_link(experts.granite(), 200e6) as url:
        check("200 MB/s, granite in 667MB", url, 8, host_memory="667MB")


def slow_link() -> None:
    """Each connection gets a tenth of the link, so a probe of a few requests would not fill it."""
    with over_a_link(harness.smollm("135M"), 20e6, 2e6, 0.1) as url:
        check("20 MB/s, 135M in 250MB", url, 4, host_memory="250MB")


def price_and_run(source: str, job: list[int], options: dict[str, Any]) -> dict[str, Any]:
    from layerfeed import AutoModel, generate_batch, plan

    rows, prompt_tokens, new_tokens = job
    options = {"device": "cpu"} | options
    began = time.perf_counter()
    planned = plan(source, rows=rows, prompt_tokens=prompt_tokens, new_tokens=new_tokens, **options)
    planning = time.perf_counter() - began

    model = AutoModel.from_pretrained(source, **options)
    tokens = range(100, len(model.tokenizer))
    generator = random.Random(0)
    prompts = [generator.choices(tokens, k=prompt_tokens) for _ in range(rows)]
    began = time.perf_counter()
    # No id ends a row, so that each has all its tokens without a rule that would take time.
    replies = generate_batch(model, prompts, max_new_tokens=new_tokens, eos_token_id=None)
    seconds = time.perf_counter() - began
    assert all(len(reply.token_ids) == new_tokens for reply in replies)
    stats = model.feed.stats()
    real = {"seconds": seconds, "passes": stats.passes, "bytes": stats.bytes_read}
    return {"planning": planning, "plan": asdict(planned), **real}


def job_error_of(found: dict[str, Any]) -> float:
    return found["plan"]["job_seconds"] / found["seconds"] - 1


def check_job(name: str, source: object, job: tuple[int, int, int], **options: Any) -> None:
    """Report the round whose error is the median. `job` is rows, prompt tokens and new tokens."""
    rounds = [run_apart(price_and_run, source, job, options) for _ in range(ROUNDS)]
    rounds.sort(key=job_error_of)
    found = rounds[ROUNDS // 2]
    plan, error = found["plan"], job_error_of(found)
    title = "{}, {} rows of {} + {}: planned, real".format(name, *job)
    figure = f"{plan['job_seconds']:.1f}, {found['seconds']:.1f} s: {error:+.0%}"
    report(title, figure, "30%", abs(error) <= 0.3)
    report("  the errors of all rounds", ", ".join(f"{job_error_of(each):+.0%}" for each in rounds))
    passes = f"{plan['job_passes']}, {found['passes']} passes"
    sizes = f"{plan['job_bytes_read'] / 1e9:.2f}, {found['bytes'] / 1e9:.2f} GB"
    report(
        f"  {plan['job_bottleneck']}, planned in {found['planning']:.0f} s", f"{passes}; {sizes}"
    )


def jobs(size: str) -> None:
    for job in JOBS:
        check_job(size, harness.smollm(size), job, host_memory="100MB")


CASES: dict[str, Callable[..., None]] = {
    "local": partial(local, "700MB", 10),
    "local-min": partial(local, "min", 6),
    "resident": partial(local, "5GB", 16),
    "local-packed": local_packed,
    "s3": s3,
    "s3-packed": s3_packed,
    "half-cached": partial(s3_cached, "360MB"),
    "all-cached": partial(s3_cached, "1GB"),
    "local-nf4": local_nf4,
    "remote-nf4": remote_nf4,
    "granite": granite,
    "slow-link": slow_link,
    "jobs-135M": partial(jobs, "135M"),
    "jobs-360M": partial(jobs, "360M"),
}

if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts(CASES)
