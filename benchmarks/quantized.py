"""SmolLM2-1.7B in NF4 against bf16, from S3 over 100 MB/s."""

from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

BUDGET = "200MB"


def write(plain: str, folder: str) -> None:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    options = {"quantization_config": config, "device_map": "cpu"}
    AutoModelForCausalLM.from_pretrained(plain, **options).save_pretrained(folder)


def ours(url: str) -> dict[str, Any]:
    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(url, device="cpu", host_memory=BUDGET)
    return decode(model, 3)


def main() -> None:
    harness.describe_machine()
    plain, folder = harness.smollm("1.7B"), harness.WORK / "SmolLM2-1.7B-NF4"
    if not (folder / "model.safetensors").exists():
        run_apart(write, plain, folder)
    results = {}
    with harness.minio() as server:
        urls = {"bf16": server.upload(plain), "NF4": server.upload(folder)}
        with harness.shaped(server, 100e6) as link:
            for name, url in urls.items():
                run = run_apart(ours, url)
                results[name] = link.bytes_between(*run["done"][1:]), seconds_per_token(run)
                report(name, f"{results[name][0] / 1e6:.0f} MB, {results[name][1]:.1f} s a token")
    share, gain = results["NF4"][0] / results["bf16"][0], results["bf16"][1] / results["NF4"][1]
    report("  bytes", f"{share:.1%}", "35%", share <= 0.35)
    report("  speed", f"{gain:.2f}x", "2.5x", gain >= 2.5)


if __name__ == "__main__":
    main()
