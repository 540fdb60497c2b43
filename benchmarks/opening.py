"""How the time to open a checkpoint grows with its number of tensors."""

import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import report, run_apart
from benchmarks.hollow import write_hollow

EXPERTS, HIDDEN, MLP = 1024, 64, 32


def write_experts(folder: Path, layers: int) -> int:
    """A Mixtral that stores each matrix of each expert on its own."""
    from transformers import MixtralConfig

    config = MixtralConfig(
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=EXPERTS,
    )
    shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (256, HIDDEN))
    shapes["model.norm.weight"] = (HIDDEN,)
    for layer in range(layers):
        block = {f"self_attn.{kind}_proj": (HIDDEN, HIDDEN) for kind in "qkvo"}
        block |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        block["block_sparse_moe.gate"] = (EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            for name, shape in (
                ("w1", (MLP, HIDDEN)),
                ("w2", (HIDDEN, MLP)),
                ("w3", (MLP, HIDDEN)),
            ):
                block[f"block_sparse_moe.experts.{expert}.{name}"] = shape
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    write_hollow(folder, config, shapes, shard_bytes=20_000_000)
    return len(shapes)


def open_once(folder: str) -> float:
    from transformers import MixtralForCausalLM  # noqa: F401 (imports are not timed)

    from layerfeed import AutoModel

    began = time.perf_counter()
    AutoModel.from_pretrained(folder, device="cpu", host_memory="200MB")
    return time.perf_counter() - began


def main() -> None:
    harness.describe_machine()
    costs = []
    for layers in (8, 32, 163):
        with tempfile.TemporaryDirectory() as folder:
            count = write_experts(Path(folder), layers)
            seconds = run_apart(open_once, folder)
        costs.append(seconds / count)
        report(f"{count:,} tensors", f"{seconds:.1f} s, {costs[-1] * 1e6:.0f} µs a tensor")
    report("  the largest", f"{seconds:.1f} s", "under 45 s", seconds < 45)
    growth = costs[-1] / costs[0]
    report("  cost a tensor, largest against smallest", f"{growth:.2f}x", "linear", growth < 1.5)


if __name__ == "__main__":
    main()
