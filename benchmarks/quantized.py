"""SmolLM2-1.7B in 4 bits against bf16: from a local disk, in RAM, and from S3 over 100 MB/s."""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, empty_page_cache, report, run_apart, seconds_per_token

ROUNDS = 3


def write_nf4(plain: str, folder: str) -> None:
    from tests.support.quantized import quantize_bnb

    quantize_bnb(
        plain,
        folder,
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )


def write_int4(plain: str, folder: str) -> None:
    from tests.support.quantized import quantize_compressed

    quantize_compressed(plain, Path(folder), "W4A16")


def checkpoint(name: str) -> Path:
    """The model in "bf16", "NF4" or compressed-tensors' "int4"."""
    plain = harness.smollm("1.7B")
    if name == "bf16":
        return plain
    folder = harness.WORK / f"SmolLM2-1.7B-{name}"
    if not (folder / "model.safetensors").exists():
        run_apart({"NF4": write_nf4, "int4": write_int4}[name], plain, folder)
        os.sync()
    return folder


def ours(source: str, budget: str, count: int) -> dict[str, Any]:
    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(source, device="cpu", host_memory=budget)
    return decode(model, count, partial(empty_page_cache, source))


def loaded(folder: str, count: int) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    return decode(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"), count)


def in_turns(sides: dict[str, Callable[[], dict[str, Any]]]) -> dict[str, float]:
    """The median seconds per token of each side, which is also printed."""
    rounds = [[seconds_per_token(run()) for run in sides.values()] for _ in range(ROUNDS)]
    medians = {}
    for name, times in zip(sides, zip(*rounds, strict=True), strict=True):
        medians[name] = statistics.median(times)
        report(name, f"{medians[name]:.3f} s/token ({min(times):.3f} to {max(times):.3f})")
    return medians


def from_disk() -> None:
    names = {f"local disk, 300 MB: {name}": name for name in ("bf16", "NF4", "int4")}
    sides = {
        label: partial(run_apart, ours, checkpoint(name), "300MB", 12)
        for label, name in names.items()
    }
    times = dict(zip(names.values(), in_turns(sides).values(), strict=True))
    for name in ("NF4", "int4"):
        gain = times["bf16"] / times[name]
        report(f"  {name} against bf16", f"{gain:.2f}x", "2.5x", gain >= 2.5)


def in_ram() -> None:
    for name, target in (("NF4", 1.25), ("bf16", 1)):
        folder = checkpoint(name)
        sides = {
            f"in RAM, {name}: transformers": partial(run_apart, loaded, folder, 8),
            f"in RAM, {name}: layerfeed": partial(run_apart, ours, folder, "5GB", 24),
        }
        theirs, own = in_turns(sides).values()
        report(
            "  our time against theirs", f"{own / theirs:.2f}x", f"{target}x", own < target * theirs
        )


def from_s3() -> None:
    results = {}
    with harness.minio() as server:
        urls = {name: server.upload(checkpoint(name)) for name in ("bf16", "NF4")}
        with harness.shaped(server, 100e6) as link:
            for name, url in urls.items():
                run = run_apart(ours, url, "200MB", 3)
                results[name] = link.bytes_between(*run["done"][1:]), seconds_per_token(run)
                report(name, f"{results[name][0] / 1e6:.0f} MB, {results[name][1]:.1f} s a token")
    share, gain = results["NF4"][0] / results["bf16"][0], results["bf16"][1] / results["NF4"][1]
    report("  bytes", f"{share:.1%}", "35%", share <= 0.35)
    report("  speed", f"{gain:.2f}x", "2.5x", gain >= 2.5)


def main() -> None:
    harness.describe_machine()
    harness.run_parts({"disk": from_disk, "ram": in_ram, "s3": from_s3})


if __name__ == "__main__":
    main()
