"""A 2-of-32 mixture of experts from S3: bytes and speed by routing, against whole layers."""

from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

SHAPE = {"hidden_size": 1024, "moe_intermediate_size": 1408, "num_hidden_layers": 8}
SHAPE |= {"num_experts": 32, "num_experts_per_tok": 2, "num_attention_heads": 16}
SHAPE |= {"num_key_value_heads": 4, "head_dim": 64, "vocab_size": 16384}
EXPERT = 3 * SHAPE["hidden_size"] * SHAPE["moe_intermediate_size"] * 2


def write(folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_moe", **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def ours(url: str, count: int, options: dict[str, Any]) -> dict[str, Any]:
    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(url, device="cpu", **options)
    read: list[int] = []
    run = decode(model, count, lambda: read.append(model.feed.stats().bytes_read))
    return run | {"bytes": (read[-1] - read[1]) / (count - 2)}


def same_logits(folder: str, url: str) -> bool:
    import torch
    from transformers import AutoModelForCausalLM

    from layerfeed import AutoModel

    loaded = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    model = AutoModel.from_pretrained(url, device="cpu", host_memory="min", exact=True)
    ids = torch.tensor([harness.PROMPT_IDS])
    return torch.equal(model(ids).logits, loaded(ids).logits)


def main() -> None:
    harness.describe_machine()
    folder = harness.WORK / "moe-2-of-32"
    if not (folder / "model.safetensors").exists():
        run_apart(write, folder)
    size, layers = Path(folder, "model.safetensors").stat().st_size, SHAPE["num_hidden_layers"]
    looked_up = SHAPE["vocab_size"] * SHAPE["hidden_size"] * 2
    needed = size - looked_up - layers * 30 * EXPERT
    report("model", f"{size / 1e9:.2f} GB")
    report("dense parts and routed experts", f"{needed / 1e6:.1f} MB")
    with harness.minio() as server:
        url = server.upload(folder)
        ratio = run_apart(ours, url, 10, {"host_memory": "min"})["bytes"] / needed
        report('  read per token at "min"', f"{ratio:.3f}x", "1.25x", ratio <= 1.25)
        same = run_apart(same_logits, folder, url)
        report("  logits identical with exact=True", str(same), "True", same)
        with harness.shaped(server, 200e6):
            whole = {"experts_implementation": "grouped_mm"}
            for budget in ("min", "900MB"):
                routed = seconds_per_token(run_apart(ours, url, 12, {"host_memory": budget}))
                streamed = seconds_per_token(
                    run_apart(ours, url, 3, {"host_memory": budget} | whole)
                )
                report(f"200 MB/s, {budget}: whole layers", f"{streamed:.2f} s/token")
                gain = streamed / routed
                report("  by routing", f"{routed:.2f} s/token, {gain:.1f}x", "5x", gain >= 5)


if __name__ == "__main__":
    main()
