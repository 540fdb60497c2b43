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


def chat_rows(folder: str) -> dict[str, Any]:
    """transformers gets the very micro-batches that were run."""
    from transformers import AutoModelForCausalLM

    from layerfeed import AutoModel, generate_batch

    model = AutoModel.from_pretrained(folder, device="cpu", host_memory="100MB", exact=True)
    loaded, generate, calls = AutoModelForCausalLM.from_pretrained(folder), model.generate, []

    def noting(**inputs: Any) -> None:
        calls.append((inputs["input_ids"], inputs["attention_mask"], generate(**inputs)))

    model.generate = noting
    generate_batch(model, chats(96), max_new_tokens=8)
    same = 0
    for ids, mask, found in calls:
        expected = loaded.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False)
        same += int((found == expected).all(1).sum())
    return {"passes": model.feed.stats().passes, "same": same, "batches": len(calls)}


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

    from layerfeed.cli.batch import run as run_batch

    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        with Path(work, "in.jsonl").open("w") as file:
            for number, messages in enumerate(chats(count)):
                body = {"prompt": messages[0]["content"], "max_tokens": 4}
                print(
                    json.dumps({"custom_id": f"r{number}", "url": "/v1/completions", "body": body}),
                    file=file,
                )
        began = time.perf_counter()
        run_batch(
            folder, f"{work}/in.jsonl", f"{work}/out.jsonl", max_active=96, host_memory="100MB"
        )
        return {"seconds": time.perf_counter() - began, "peak": harness.peak_rss()}


def main() -> None:
    harness.describe_machine()
    folder = harness.smollm("135M")
    run = run_apart(chat_rows, folder)
    report(
        f"96 chat rows in {run['batches']} micro-batches",
        f"{run['passes']} passes",
        "10",
        run["passes"] <= 10,
    )
    report("  rows equal to transformers'", str(run["same"]), "96", run["same"] == 96)

    short, long = (run_apart(job, folder, count) for count in (288, 2880))
    for name, each in (("288 rows", short), ("2,880 rows", long)):
        report(name, f"{each['seconds']:.1f} s, {each['peak'] / 1e6:.0f} MB")
    memory, seconds = (long[key] / short[key] for key in ("peak", "seconds"))
    report("  memory", f"{memory:.2f}x", "the same", memory < 1.1)
    report("  time", f"{seconds:.1f}x", "linear", seconds < 11)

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


if __name__ == "__main__":
    main()
