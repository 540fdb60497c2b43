"""The Python around resident weights: 80 layers so small that their products take no time."""

import statistics
import tempfile

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 80}
SHAPE |= {"num_attention_heads": 4, "vocab_size": 5000}
ROUNDS = 30


def measure(folder: str) -> list[list[float]]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from layerfeed import AutoModel

    torch.set_num_threads(1)
    config = AutoConfig.for_model("llama", **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    models = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoModel.from_pretrained(folder, device="cpu"),
    )
    return [[seconds_per_token(decode(model, 8)) for model in models] for _ in range(ROUNDS)]


def main() -> None:
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        rounds = run_apart(measure, folder)
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(own / other for other, own in rounds)
    report("transformers", f"{theirs * 1000:.1f} ms a token")
    report("layerfeed", f"{ours * 1000:.1f} ms a token, {ratio:.2f}x")


if __name__ == "__main__":
    main()
