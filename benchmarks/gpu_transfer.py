"""Weights in pinned host memory, little device memory: how full the link to the GPU stays."""

import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.harness import decode, report, seconds_per_token
from layerfeed import AutoModel


def host_to_device_bandwidth() -> float:
    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = source.to("cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(10):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize()
    return 10 * source.nbytes / (time.perf_counter() - began)


def write_checkpoint(folder: str) -> list[int]:
    """Sixteen layers of Llama-3-8B's shape with random weights. Returns its greedy tokens."""
    config = LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_hidden_layers=16, num_key_value_heads=8
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return list(decode(model, 20)["tokens"])


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    harness.describe_machine()
    print(torch.cuda.get_device_name())
    bandwidth = host_to_device_bandwidth()
    with tempfile.TemporaryDirectory() as folder:
        expected = write_checkpoint(folder)
        model = AutoModel.from_pretrained(
            folder, device="cuda", host_memory="12GB", device_memory="1GB", exact=True
        )
        run, pipeline = decode(model, 20), model.feed._pipeline
        model.feed.close()
    if run["tokens"] != expected:
        raise SystemExit("The tokens differ from those of transformers.")
    copied = sum(unit.stored_size for unit in pipeline.recurring if unit not in pipeline.resident)
    rate = copied / seconds_per_token(run)
    report("pinned host to device", f"{bandwidth / 1e9:.1f} GB/s")
    figure = f"{rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%}"
    report("layerfeed, decoding", figure, "90%", rate >= 0.9 * bandwidth)


if __name__ == "__main__":
    main()
