"""On a CUDA device: are the logits right, and how fast is a 7B model from RAM and from disk?

It also checks and times one layer of that model in each quantized format, and steps of LoRA.

It needs no network and ends within ten minutes. Each part runs in a process of its own, so one
that fails or hangs is reported and the others still run.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from benchmarks.gpu_quantized import ON_THE_SIMULATOR, time_formats
from benchmarks.harness import decode, empty_page_cache, seconds_per_token

ALL_SECONDS = 580
SHARE_OF_THE_LINK, TIMES_ACCELERATE = 0.9, 2
PROMPT = list(range(3, 11))


class Size(NamedTuple):
    """`memory` is what a contender may keep on the device, and in RAM when it reads from disk.

    `step` is the number of rows in a step of fine-tuning, and their length.
    """

    config: dict[str, int]
    memory: int
    copy_bytes: int
    step: tuple[int, int]


LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = {
    "7B": Size(
        LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
        memory=2 * 10**9,
        copy_bytes=1 << 30,
        step=(8, 512),
    ),
    "tiny": Size(
        LLAMA
        | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "vocab_size": 320},
        memory=3 * 10**6,
        copy_bytes=1 << 20,
        step=(2, 8),
    ),
}


def write_checkpoint(folder: str, size: str, layers: int | None = None) -> int:
    """Random weights, a layer to a file, so that the model is never held. Returns their size."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SIZES[size].config, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.num_hidden_layers = layers or config.num_hidden_layers
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
    file_of = {name: f"{'.'.join(name.split('.')[:3])}.safetensors" for name in shapes}

    def random(shape: torch.Size) -> torch.Tensor:
        values = torch.randn(shape, device="cuda") * 0.02 + (len(shape) == 1)  # Norms are near 1.
        return values.bfloat16().cpu()

    torch.manual_seed(0)
    for file in dict.fromkeys(file_of.values()):
        tensors = {name: random(shapes[name]) for name in shapes if file_of[name] == file}
        save_file(tensors, Path(folder, file), metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": file_of}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    os.sync()  # Pages that are not yet written cannot leave the page cache.
    return sum(2 * shape.numel() for shape in shapes.values())


def raw_copy(size: str) -> dict[str, Any]:
    import torch

    source = torch.empty(SIZES[size].copy_bytes, dtype=torch.uint8, pin_memory=True)
    target = source.to("cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(10):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    rate = 10 * source.nbytes / (time.perf_counter() - began)
    return {"card": torch.cuda.get_device_name(), "rate": rate}


def prepare(folder: str, size: str) -> dict[str, Any]:
    """What the comparisons of speed need: the link's own rate, and a model."""
    return raw_copy(size) | {"weights": write_checkpoint(folder, size)}


def compare_logits(folder: str, size: str) -> float:
    """Four layers of the model, which any card can load. Returns the default's largest error."""
    import torch
    from transformers import AutoModelForCausalLM

    from layerfeed import AutoModel

    weights = write_checkpoint(folder, size, layers=4)
    ids = torch.arange(3, 303, device="cuda").view(2, -1)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder).cuda()(ids).logits
    errors = {}
    for exact in (True, False):
        budgets = {"host_memory": weights // 2, "device_memory": weights // 2}
        model = AutoModel.from_pretrained(folder, device="cuda", exact=exact, **budgets)
        with model.feed:  # Later passes reuse the rings' memory, which the first does not.
            worst = torch.stack(
                [(model(ids).logits - expected).abs().max() for _ in range(3)]
            ).max()
        errors[exact] = float(worst / expected.abs().max())
    if not (errors[True] == 0 and errors[False] < 0.03):
        raise SystemExit(f"The logits differ: by {errors[True]} if exact, else by {errors[False]}.")
    return errors[False]


def timed(model: Any, folder: str, *, from_disk: bool, count_pauses: bool) -> dict[str, Any]:
    after_token = (lambda: empty_page_cache(folder)) if from_disk else lambda: None
    run = decode(model, 4 if from_disk else 10, after_token, PROMPT)
    return {"seconds": seconds_per_token(run, count_pauses=count_pauses)}


def layerfeed(folder: str, size: str, weights: int, from_disk: bool) -> dict[str, Any]:
    import psutil

    from layerfeed import AutoModel
    from layerfeed.models.running.feed import runtime_of

    memory = SIZES[size].memory
    if not from_disk and psutil.virtual_memory().available < weights + memory:
        raise SystemExit(f"It needs {(weights + memory) / 1e9:.0f} GB of free RAM.")
    host_memory = memory if from_disk else weights + memory
    model = AutoModel.from_pretrained(
        folder, device="cuda", host_memory=host_memory, device_memory=memory
    )
    pipeline = runtime_of(model).pipeline
    with model.feed:
        if pipeline.device.pinner is None:
            raise SystemExit("The copy stream failed its check, and blocking copies were used.")
        # It reads on while the page cache is emptied, so that time counts for it alone.
        result = timed(model, folder, from_disk=from_disk, count_pauses=True)
        return result | {"copied": pipeline.metrics.transferred_bytes}


def accelerate(folder: str, size: str, weights: int, from_disk: bool) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    memory = SIZES[size].memory
    limits = {0: memory, "cpu": memory if from_disk else 2 * weights}
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as spare:
        model = AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", max_memory=limits, offload_folder=spare
        )
        places = set(model.hf_device_map.values())
        if not {0, "disk" if from_disk else "cpu"} <= places:
            raise SystemExit(f"accelerate placed the model on {places}.")
        return timed(model, folder, from_disk=from_disk, count_pauses=False)


def finetuning(folder: str, size: str, weights: int) -> dict[str, Any]:
    from benchmarks.finetuning import on_gpu

    return on_gpu.compare(folder, weights, SIZES[size].memory, SIZES[size].step)


class Run:
    """Runs the parts within one deadline, and prints their results."""

    def __init__(self, seconds: float) -> None:
        self.failures = 0
        self._deadline = time.monotonic() + seconds
        simulator = sys.modules.get("tests.simulated_cuda")
        self._is_simulated = bool(simulator and simulator.is_loaded())

    def attempt(self, name: str, seconds: float, part: Callable[..., Any], *arguments: Any) -> Any:
        """Its result, or None if it failed or took longer than that."""
        seconds = max(0, min(seconds, self._deadline - time.monotonic()))
        setup = ON_THE_SIMULATOR if self._is_simulated else ""
        try:
            return harness.run_apart(part, *arguments, setup=setup, timeout=seconds)
        except subprocess.TimeoutExpired:
            reason = f"It was stopped after {seconds:.0f} s."
        except SystemExit as failure:
            reason = str(failure)
        self.failures += 1
        harness.report(name, "FAILED")
        print(reason, flush=True)
        return None

    def report_speed(
        self, name: str, figure: str, target: str = "", met: bool | None = None
    ) -> None:
        if self._is_simulated:
            harness.report(name, "ran (simulated, so not timed)")
        else:
            harness.report(name, figure, target, met)


def compare_speed(run: Run, model: list[Any], link: float, *, from_disk: bool) -> None:
    place, seconds = ("disk", 130) if from_disk else ("RAM", 90)
    name = f"layerfeed from {place}"
    if ours := run.attempt(name, seconds, layerfeed, *model, from_disk):
        run.report_speed(name, f"{ours['seconds']:.3f} s/token")
    if ours and not from_disk:
        rate = ours["copied"] / ours["seconds"]
        figure, met = f"{rate / 1e9:.1f} GB/s, {rate / link:.0%}", rate >= SHARE_OF_THE_LINK * link
        run.report_speed("  against the raw copy", figure, f"{SHARE_OF_THE_LINK:.0%}", met)
    name = f"accelerate from {place}"
    if theirs := run.attempt(name, seconds, accelerate, *model, from_disk):
        run.report_speed(name, f"{theirs['seconds']:.3f} s/token")
    if ours and theirs:
        ratio = theirs["seconds"] / ours["seconds"]
        met = ratio >= TIMES_ACCELERATE
        run.report_speed("  layerfeed against it", f"{ratio:.2f}x", f"{TIMES_ACCELERATE}x", met)


def compare_quantized(run: Run, size: str) -> None:
    rows = run.attempt("quantized layers", 120, time_formats, harness.WORK, SIZES[size].config)
    for name, row in (rows or {}).items():
        figure = f"{row['seconds'] * 1e3:.2f} ms, {row['plain_seconds'] * 1e3:.2f} ms if exact"
        run.report_speed(f"{name} ({' and '.join(row['kernels'])}) ", figure)


def compare_finetuning(run: Run, folder: str, size: str, weights: int) -> None:
    sides = run.attempt("fine-tuning", 180, finetuning, folder, size, weights) or {}
    tokens = math.prod(SIZES[size].step)
    for place, side in sides.items():
        name = "fine-tuning a loaded model" if place == "loaded" else f"fine-tuning from {place}"
        if isinstance(side, str):
            harness.report(name, f"skipped, since {side}")
            continue
        run.report_speed(name, f"{tokens / side['seconds']:.0f} tokens/s")
        harness.report("  peak device memory", f"{side['peak'] / 1e9:.2f} GB")
        harness.report("  losses", ", ".join(f"{loss:.4f}" for loss in side["losses"]))
        if place == "disk":
            reads = side["bytes_read"] / weights
            harness.report("  reads of the model a step", f"{reads:.2f}")


def check_logits(run: Run, size: str) -> None:
    name = "logits against a loaded model"
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        if (error := run.attempt(name, 90, compare_logits, folder, size)) is not None:
            harness.report(name, f"identical if exact, else within {error:.1%} of the largest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to see that it all runs")
    parser.add_argument("--finetuning", action="store_true", help="only the steps of LoRA")
    given = parser.parse_args()
    size = "tiny" if given.tiny else "7B"
    # On a machine without a network, layerfeed may not have been installed.
    paths = [str(harness.ROOT / "src"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # On a GPU, transformers would otherwise fetch kernels from the Hub.
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    harness.describe_machine()
    harness.WORK.mkdir(parents=True, exist_ok=True)
    run = Run(ALL_SECONDS)

    if not given.finetuning:
        check_logits(run, size)
        compare_quantized(run, size)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        if ready := run.attempt("a raw copy, and writing the model", 180, prepare, folder, size):
            print(ready["card"])
            run.report_speed("raw copy from pinned memory", f"{ready['rate'] / 1e9:.1f} GB/s")
            model = [folder, size, ready["weights"]]
            if not given.finetuning:
                for from_disk in (False, True):
                    compare_speed(run, model, ready["rate"], from_disk=from_disk)
            compare_finetuning(run, *model)
    if run.failures:
        raise SystemExit(f"{run.failures} part(s) failed.")


if __name__ == "__main__":
    main()
