"""Llama 8B, 70B and 405B in 1 GB. The files are sparse, so this shows memory and scaling alone."""

import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart
from benchmarks.hollow import write_hollow

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
    "405B": (16384, 53248, 126, 128),
}


def write_llama(folder: Path, name: str, layers: int | None = None) -> int:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    fields = dict(zip(FIELDS, SHAPES[name], strict=True))
    fields["num_hidden_layers"] = layers or fields["num_hidden_layers"]
    config = LlamaConfig(vocab_size=128256, num_key_value_heads=8, **fields)
    with torch.device("meta"):
        tensors = LlamaForCausalLM(config).state_dict()
    return write_hollow(folder, config, {key: tuple(t.shape) for key, t in tensors.items()})


def generate(folder: str, tokens: int) -> tuple[float, int]:
    """The last token's seconds. The first also pays for touching the memory."""
    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(folder, device="cpu", host_memory="1GB")
    times = [time.time(), *decode(model, tokens, prompt=[1])["done"]]
    return times[-1] - times[-2], harness.peak_rss()


def main() -> None:
    harness.describe_machine()
    harness.WORK.mkdir(parents=True, exist_ok=True)
    rates, peaks = [], []
    for name in SHAPES:
        with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
            size = write_llama(Path(folder), name)
            seconds, peak = run_apart(generate, folder, 1 if name == "405B" else 2)
        rates.append(seconds / size)
        peaks.append(peak)
        figure = f"{seconds:.1f} s, peak RSS {peak / 1e9:.2f} GB"
        report(f"{name}, {size / 1e9:.0f} GB", figure, "1.7 GB", peak <= 1.7e9)
    rate, peak = rates[1] / rates[0], peaks[1] / peaks[0]
    report("70B against 8B: time for each byte", f"{rate:.2f}x", "linear", 0.75 < rate < 1.25)
    report("70B against 8B: peak RSS", f"{peak:.2f}x", "flat", peak < 1.1)


if __name__ == "__main__":
    main()
