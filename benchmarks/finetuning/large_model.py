"""One step on Llama-70B's shape in 4 bits. The files are sparse, so this shows memory and reads."""

import math
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks import published_configs as configs
from benchmarks import published_tensors as parts
from benchmarks.finetuning import ours
from benchmarks.finetuning.recorder import step_seconds
from benchmarks.finetuning.workload import RANK, from_opticks
from benchmarks.harness import report, run_apart
from benchmarks.hollow import split_by_size
from benchmarks.published import Checkpoint
from benchmarks.published_configs import Config
from benchmarks.scaling import FIELDS, SHAPES

BUDGET = "1GB"
MOST_RSS = 3e9
GROWTH_ALLOWANCE = 1.25  # For the allocator, whose free pages also count as resident.
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    },
}


def llama_config(shape: str, layers: int) -> Config:
    sizes = dict(zip(FIELDS, SHAPES[shape], strict=True))
    return configs.LLAMA_405B | sizes | {"num_hidden_layers": layers, "quantization_config": INT4}


def write_model(folder: Path, config: Config) -> int:
    """With SmolLM2's tokenizer. Returns the size of the tensors, apart from the embeddings.

    A step reads only some rows of those, so they would make its reads look fewer.
    """
    from transformers import AutoTokenizer

    embeddings, tensors = parts.ends(config)
    for number in range(config["num_hidden_layers"]):
        tensors |= parts.llama_layer(config, number, parts.packed_int4)
    Checkpoint(config, split_by_size(embeddings | tensors, 5 * 10**9)).write(folder)
    AutoTokenizer.from_pretrained(harness.smollm("135M")).save_pretrained(folder)
    return sum(tensor.size for tensor in tensors.values())


def needs_of_a_layer(config: Config, tokens: int) -> dict[str, int]:
    """The bytes of all that may grow with the layers."""
    shapes = [tensor.shape for tensor in parts.llama_layer(config, 0, parts.bf16).values()]
    adapter = 4 * RANK * sum(sum(shape) for shape in shapes if len(shape) == 2)
    return {
        "adapter": adapter,
        "its gradients": adapter,
        "its optimizer state": 2 * adapter,
        "saved block inputs": 2 * tokens * config["hidden_size"],
    }


def one_step(shape: str, layers: int, tokens: int) -> int:
    """Print the figures of a whole job of one step, and return its peak RSS."""
    config = llama_config(shape, layers)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        size = write_model(Path(folder), config)
        work = from_opticks(Path(folder), 1, tokens, steps=1)
        record = run_apart(ours.finetune, work, folder, BUDGET, None)
    [seconds], [count], [loss] = step_seconds(record), record["bytes_read"], record["losses"]
    name = f"Llama-{shape} in 4 bits, {layers} layers, {tokens} tokens"
    peak = record["peak"]
    report(name, f"peak RSS {peak / 1e9:.2f} GB", f"{MOST_RSS / 1e9:.0f} GB", peak < MOST_RSS)
    report("  time", f"{seconds:.1f} s")
    report(f"  reads of its {size / 1e9:.1f} GB of layers and head", f"{count / size:.2f}")
    uniform = math.log(config["vocab_size"])  # A head of zeros makes every token as likely.
    report("  loss", f"{loss:.4f}", f"{uniform:.4f}", math.isclose(loss, uniform, rel_tol=1e-3))
    return peak


def compare_depths(*, tiny: bool) -> None:
    shape, fewer, more, tokens = ("8B", 1, 2, 16) if tiny else ("70B", 4, 8, 256)
    print()
    before = one_step(shape, fewer, tokens)
    growth = one_step(shape, more, tokens) - before
    needs = needs_of_a_layer(llama_config(shape, 1), tokens)
    computed = (more - fewer) * sum(needs.values())
    target = f"{GROWTH_ALLOWANCE}x the computed {computed / 1e6:.0f} MB"
    met = growth <= GROWTH_ALLOWANCE * computed
    report(f"growth from {fewer} to {more} layers", f"{growth / 1e6:.0f} MB", target, met)
    for name, size in needs.items():
        report(f"  {name}, computed", f"{(more - fewer) * size / 1e6:.0f} MB")
