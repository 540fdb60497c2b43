"""`layerfeed quantize`: its speed from a shaped link, its memory, and what it does to perplexity.

The text is the opening of Isaac Newton's Opticks (fourth edition, 1730), which is in the public
domain.
"""

import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.experts import granite
from benchmarks.harness import report, run_apart
from benchmarks.scaling import write_llama

RATE = 100e6
TEXT = Path(__file__).with_name("opticks.txt")
WINDOWS, WINDOW_TOKENS = 8, 1024


def quantize(source: str, dest: str, name: str = "int4") -> dict[str, float]:
    """The imports are not timed, but reading the headers and planning are."""
    from transformers import GraniteMoeForCausalLM, LlamaForCausalLM  # noqa: F401

    from layerfeed import quantize

    began = time.perf_counter()
    quantize(source, dest, format=name)
    return {"seconds": time.perf_counter() - began, "peak": harness.peak_rss()}


def sizes_in(folder: Path) -> dict[str, int]:
    sizes = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            sizes[name] = end - start
    return sizes


def share_of_matrices(source: Path, copy: Path) -> float:
    """The bytes of all that was quantized, scales included, over what it took before."""
    before, after = sizes_in(source), sizes_in(copy)
    unchanged = sum(size for name, size in before.items() if after.get(name) == size)
    return (sum(after.values()) - unchanged) / (sum(before.values()) - unchanged)


def link() -> None:
    with harness.minio() as server:
        for folder in (harness.smollm("1.7B"), granite()):
            url = server.upload(folder)
            size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
            with tempfile.TemporaryDirectory(dir=harness.WORK) as dest:
                with harness.shaped(server, RATE) as shaped:
                    run = run_apart(quantize, url, dest)
                share = share_of_matrices(folder, Path(dest))
            speed = size / run["seconds"] / RATE
            reads = sum(sent for _, sent in shaped.sent) / size
            figure = f"{run['seconds']:.1f} s, {speed:.1%} of the link"
            report(folder.name, figure, "85%", speed >= 0.85)
            report(
                "  bytes over the link, against the source's", f"{reads:.3f}x", "once", reads < 1.02
            )
            report("  peak RSS", f"{run['peak'] / 1e9:.2f} GB", "1.2 GB", run["peak"] < 1.2e9)
            report("  quantized matrices, against bf16", f"{share:.1%}", "28%", share <= 0.28)


def formats() -> None:
    """From the local disk, where the cores are the limit."""
    folder = harness.smollm("360M")
    for name in ("int4", "nf4", "int8", "fp8"):
        with tempfile.TemporaryDirectory(dir=harness.WORK) as dest:
            seconds = run_apart(quantize, folder, dest, name)["seconds"]
        report(
            f"SmolLM2-360M to {name}", f"{sum(sizes_in(folder).values()) / seconds / 1e6:.0f} MB/s"
        )


def memory() -> None:
    """Both from the local disk. The large one is sparse, with the matrices of Llama 70B."""
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        work = Path(folder)
        small = run_apart(quantize, harness.smollm("1.7B"), work / "small")["peak"]
        size = write_llama(work / "source", "70B", layers=18)
        large = run_apart(quantize, work / "source", work / "large")["peak"]
    report("SmolLM2-1.7B, 3.4 GB: peak RSS", f"{small / 1e9:.2f} GB", "1.2 GB", small < 1.2e9)
    report(f"{size / 1e9:.0f} GB: peak RSS", f"{large / 1e9:.2f} GB", "flat", large < 1.1 * small)


def measure_perplexity(folder: str, options: dict[str, Any]) -> float:
    import torch

    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(folder, device="cpu", **options)
    ids = model.tokenizer(TEXT.read_text("utf-8"), return_tensors="pt").input_ids[0]
    losses = []
    for window in ids[: WINDOWS * WINDOW_TOKENS].view(WINDOWS, WINDOW_TOKENS):
        logits = model(window[None]).logits[0, :-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:]).item())
    return math.exp(sum(losses) / WINDOWS)


def perplexity() -> None:
    source = harness.smollm("1.7B")
    plain = run_apart(measure_perplexity, source, {})
    report("bf16", f"{plain:.3f}")
    with tempfile.TemporaryDirectory(dir=harness.WORK) as cache:
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "cache_dir": cache}
        by_library = run_apart(measure_perplexity, source, options)
    report("NF4, rounded by bitsandbytes", f"{by_library:.3f}")
    for name in ("int4", "nf4", "int8", "fp8"):
        with tempfile.TemporaryDirectory(dir=harness.WORK) as dest:
            run_apart(quantize, source, dest, name)
            found = run_apart(measure_perplexity, dest, {})
        rival, baseline, most = ("NF4", by_library, 0.03) if "4" in name else ("bf16", plain, 0.01)
        more = found / baseline - 1
        report(name, f"{found:.3f}, {more:+.2%} on {rival}", f"+{most:.0%}", more <= most)


def main() -> None:
    harness.describe_machine()
    harness.run_parts({each.__name__: each for each in (link, formats, memory, perplexity)})


if __name__ == "__main__":
    main()
