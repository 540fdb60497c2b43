"""Batch jobs and scoring with SmolLM2-135M: passes, speed and memory."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import report, run_apart

THINGS = ("France", "Peru", "the moon", "a violin", "rice", "chess", "a very old oak tree", "tea")
ASKS = ("Name one fact about {}.", "Describe {} to a child.", "Why do people care about {}?")


def chats(count: int) -> list[list[dict[str, str]]]:
    texts = (ASKS[n % 3].format(THINGS[n % 8]) + " Be brief." * (n // 24 % 4) for n in range(count))
    return [[{"role": "user", "content": text}] for text in texts]


def chat_rows(folder: str, count: int) -> dict[str, Any]:
    """Compare each row with transformers' result for that row alone.

    It is in float32, since in bf16 the shape of a batch can change which token is the likeliest.
    """
    import torch
    from transformers import AutoModelForCausalLM

    from layerfeed import AutoModel, generate_batch

    options = {"device": "cpu", "dtype": torch.float32, "host_memory": "100MB"}
    model = AutoModel.from_pretrained(folder, **options)
    rows = chats(count)
    completions = generate_batch(model, rows, max_new_tokens=8)

    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    same = 0
    for messages, completion in zip(rows, completions, strict=True):
        inputs = model.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        sequence = loaded.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
        expected = sequence[inputs["input_ids"].shape[1] :].tolist()
        same += completion.token_ids == expected
    return {"passes": model.feed.stats().passes, "same": same}


def scoring(source: str, budget: str) -> dict[str, Any]:
    import torch

    from layerfeed import AutoModel, score

    model = AutoModel.from_pretrained(source, device="cpu", host_memory=budget)
    texts = torch.randint(49152, (100, 1024), generator=torch.Generator().manual_seed(0))
    if budget == "1GB":
        model(texts[:1, :1])
    passes, began = model.feed.stats().passes, time.perf_counter()
    score(model, texts)
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "passes": model.feed.stats().passes - passes,
        "peak": harness.peak_rss(),
    }


def job(folder: str, count: int) -> dict[str, Any]:
    from transformers import LlamaForCausalLM  # noqa: F401 (importing is not the job's time)

    from layerfeed import AutoModel, generate_batch  # noqa: F401
    from layerfeed.cli.batch import run as run_batch

    options = {"max_active": 96, "device": "cpu", "host_memory": "100MB"}
    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        with Path(work, "in.jsonl").open("w") as file:
            for number, messages in enumerate(chats(count)):
                body = {"prompt": messages[0]["content"], "max_tokens": 4}
                print(
                    json.dumps({"custom_id": f"r{number}", "url": "/v1/completions", "body": body}),
                    file=file,
                )
        began = time.perf_counter()
        run_batch(folder, [f"{work}/in.jsonl"], f"{work}/out.jsonl", **options)
        return {"seconds": time.perf_counter() - began, "peak": harness.peak_rss()}


def compare_chats(folder: Path, count: int = 96) -> None:
    run = run_apart(chat_rows, folder, count)
    report(f"{count} chat rows", f"{run['passes']} passes", "10", run["passes"] <= 10)
    report("  rows equal to transformers' alone", str(run["same"]), "all", run["same"] == count)


def compare_tenfold(folder: Path, count: int = 288) -> None:
    short = run_apart(job, folder, count)
    report(f"a job of {count:,} rows", f"{short['seconds']:.1f} s, {short['peak'] / 1e6:.0f} MB")
    long = run_apart(job, folder, 10 * count)
    report(f"a job of {10 * count:,} rows", f"{long['seconds']:.1f} s, {long['peak'] / 1e6:.0f} MB")
    memory, seconds = (long[key] / short[key] for key in ("peak", "seconds"))
    report("  memory", f"{memory:.2f}x", "the same", memory < 1.1)
    report("  time", f"{seconds:.1f}x", "linear", seconds < 11)


def compare_scoring(folder: Path) -> None:
    kept = run_apart(scoring, folder, "1GB")
    with harness.minio() as server:
        url = server.upload(folder)
        with harness.shaped(server, 100e6):
            run = run_apart(scoring, url, "100MB")
    share = kept["seconds"] / run["seconds"]
    report("scoring 100 x 1,024 tokens, weights in RAM", f"{kept['seconds']:.1f} s")
    report(
        "  from S3 at 100 MB/s",
        f"{run['seconds']:.1f} s, {share:.0%} of the speed",
        "90%",
        share >= 0.9,
    )
    report("  passes", str(run["passes"]), "1", run["passes"] == 1)
    report("  peak RSS", f"{run['peak'] / 1e9:.2f} GB", "2 GB", run["peak"] < 2e9)


def main() -> None:
    harness.describe_machine()
    parts = {"chats": compare_chats, "tenfold": compare_tenfold, "scoring": compare_scoring}
    harness.run_parts(parts, harness.smollm("135M"))


if __name__ == "__main__":
    main()
