"""Mixtures of experts from S3.

`routing` runs a random 2-of-32 mixture by routing, against whole layers. `guessing` runs a real
one, with and without guesses at its picks. `guessing-light` does so from a plain web server, since
MinIO takes much of two cores. Name one on the command line to run it alone.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token
from benchmarks.light_server import serving
from benchmarks.shaped_link import ShapedLink

SHAPE = {"hidden_size": 1024, "moe_intermediate_size": 1408, "num_hidden_layers": 8}
SHAPE |= {"num_experts": 32, "num_experts_per_tok": 2, "num_attention_heads": 16}
SHAPE |= {"num_key_value_heads": 4, "head_dim": 64, "vocab_size": 16384}
EXPERT = 3 * SHAPE["hidden_size"] * SHAPE["moe_intermediate_size"] * 2
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [
    {"role": "system", "content": "You are a helpful assistant."},  # The default holds the date.
    {"role": "user", "content": "Explain how a rainbow forms, and why its colours keep one order."},
]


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


def routing() -> None:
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


def granite() -> Path:
    folder = harness.WORK / GRANITE.partition("/")[2]
    if not (folder / "model.safetensors").exists():
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(GRANITE, local_dir=folder, allow_patterns=patterns)
    return folder


def chat(url: str, count: int, guesses: bool) -> dict[str, Any]:
    from layerfeed import AutoModel
    from layerfeed.models.running.feed import runtime_of

    model = AutoModel.from_pretrained(url, device="cpu", host_memory="667MB")
    if not guesses:
        runtime_of(model).pipeline.guessing.give_up("off: for comparison")
    prompt = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    run = decode(model, count, prompt=prompt)
    return run | {"stats": asdict(model.feed.stats())}


def guessing() -> None:
    with harness.minio() as server:
        url = server.upload(granite())
        with harness.shaped(server, 400e6) as link:
            compare_guessing("MinIO", url, link)


def guessing_light() -> None:
    with serving(granite()) as server, ShapedLink(server.port, 400e6, 50e6, 0.03) as link:
        compare_guessing("a light server", link.url, link)


def compare_guessing(server: str, url: str, link: ShapedLink, count: int = 24) -> None:
    """Bytes are counted on the link, so that those of cancelled requests count too."""
    runs = [run_apart(chat, url, count, guesses) for guesses in (False, True)]
    slow, fast = map(seconds_per_token, runs)
    plain, guessed = (link.bytes_between(run["done"][1], run["done"][-1]) for run in runs)
    per_token = plain / (count - 2) / 1e6
    report(
        f"granite in 667 MB from {server}: no guesses", f"{slow:.2f} s/token, {per_token:.0f} MB"
    )
    report("  with guesses", f"{fast:.2f} s/token, {slow / fast:.2f}x", "1.4 s", fast <= 1.4)
    report("  bytes", f"{guessed / plain:.3f}x", "1.15x", guessed <= 1.15 * plain)
    stats = runs[1]["stats"]
    report("  guesses that were right", f"{stats['guess_hits']} of {stats['guesses']}")
    same = runs[0]["tokens"] == runs[1]["tokens"]
    report("  the same tokens", str(same), "True", same)


if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts({"routing": routing, "guessing": guessing, "guessing-light": guessing_light})
