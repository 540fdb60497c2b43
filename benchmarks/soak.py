"""Long runs through a faulty proxy in front of MinIO, and the cost of stalled requests.

`python -m benchmarks.soak soak` and `… stalls` run one part.
"""

import json
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import trustme

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token
from tests.support.fault_proxy import FaultProxy

REQUESTS = 50_000
LARGE_REQUESTS = 10_000
ROWS = 1000
FAULT_SHARE = 0.02
FAULTS = ("cut", "stall", "reset", "lose", "500", "503")
READ_ODDS = dict.fromkeys((*FAULTS, "shift"), FAULT_SHARE / (len(FAULTS) + 1))
WRITE_ODDS = dict.fromkeys(FAULTS, FAULT_SHARE / len(FAULTS))


def forward_passes(url: str, folder: str, requests: int, budget: str) -> dict[str, Any]:
    import psutil
    import torch

    from layerfeed import AutoModel
    from layerfeed.models.running.feed import runtime_of
    from tests.support.checkpoints import IDS, reference_logits

    torch.set_num_threads(1)
    ids = IDS[:1, :2]
    expected, process = reference_logits(folder, ids), psutil.Process()
    model = AutoModel.from_pretrained(url, device="cpu", host_memory=budget, exact=True)
    samples, wrong = [], 0
    while model.feed.stats().requests < requests:
        wrong += not torch.equal(model(input_ids=ids).logits, expected)
        samples.append(usage_of(process))
    stats, store = model.feed.stats(), runtime_of(model).pipeline.source.loop.store.inner
    native = store._client.native.bytes_read / stats.bytes_read
    return {"samples": samples, "wrong": wrong, "retries": stats.retries, "native": native}


def batch_jobs(folder: str, bucket: str, rows: int) -> None:
    """Run one job on this disk, and the same from a packed copy in the bucket into the bucket."""
    import torch

    from layerfeed import pack
    from layerfeed.cli.main import main as command
    from tests.support.checkpoints import write_llama, write_tokenizer

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    model = write_llama(Path(folder, "small"), shard_size="200KB")
    write_tokenizer(model)
    with Path(folder, "in.jsonl").open("w") as file:
        for number in range(rows):
            body = {"prompt": f"question {number}", "max_tokens": 2, "temperature": 0}
            request = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)
    pack(model, f"s3://{bucket}/packed")
    places = {model: f"{folder}/clean.jsonl", f"s3://{bucket}/packed": f"s3://{bucket}/out.jsonl"}
    for source, output in places.items():
        # One row at a time gives the most writes, and numbers that no batching changes.
        options = ["--max-active", "1", "--device", "cpu", "--exact"]
        if command(["batch", str(source), "-i", file.name, "-o", output, *options]):
            raise SystemExit(f"The job into {output} failed.")


def decoding(url: str) -> dict[str, Any]:
    from layerfeed import AutoModel

    return decode(AutoModel.from_pretrained(url, device="cpu", host_memory="300MB"), 40)


def run_soak(server: Any, requests: int = REQUESTS, rows: int = ROWS) -> None:
    from tests.support.checkpoints import write_llama

    authority = trustme.CA()
    faulty = FaultProxy(server.port, READ_ODDS, write_odds=WRITE_ODDS, authority=authority)
    with tempfile.TemporaryDirectory() as folder, faulty as proxy, ThreadPoolExecutor() as pool:
        deep = write_llama(Path(folder, "deep"), num_hidden_layers=48, shard_size="1MB")
        url, bucket = server.upload(deep), server.new_bucket()
        authority.cert_pem.write_to_path(f"{folder}/ca.pem")
        os.environ.update(AWS_ENDPOINT_URL=proxy.url, AWS_CA_BUNDLE=f"{folder}/ca.pem")
        jobs = pool.submit(run_apart, batch_jobs, folder, bucket, rows)
        small = run_apart(forward_passes, url, deep, requests, "300kB")
        # obstore reads only large ranges of large files.
        shape = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 12}
        wide = write_llama(Path(folder, "wide"), shard_size="30MB", **shape)
        large = run_apart(forward_passes, server.upload(wide), wide, LARGE_REQUESTS, "24MB")
        jobs.result()
        clean = Path(folder, "clean.jsonl").read_bytes()
    del os.environ["AWS_CA_BUNDLE"]

    report("range requests through TLS, faults", f"{proxy.requests}, {proxy.faults}")
    report_passes("small ranges", small)
    report_passes("large ranges", large)
    report("writes through TLS, faults", f"{proxy.writes}, {proxy.write_faults}")
    report_rows(server, bucket, clean, rows)


def report_passes(kind: str, run: dict[str, Any]) -> None:
    samples = run["samples"]
    report(f"{kind}: bytes read by obstore", f"{run['native']:.0%}")
    report("  retries of the passes' reads", str(run["retries"]))
    report("  passes with other logits", f"{run['wrong']} of {len(samples)}", "0", not run["wrong"])
    report_flatness(samples)


def usage_of(process: Any) -> tuple[float, int, int]:
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def report_flatness(samples: list[tuple[float, int, int]]) -> None:
    """Whether `usage_of` a process is about the same early in a run and late in it."""
    tenth = len(samples) // 10
    for column, (name, slack) in enumerate([("RSS in MB", 20), ("threads", 8), ("descriptors", 8)]):
        early, late = (
            max(sample[column] for sample in part)
            for part in (samples[tenth : 2 * tenth], samples[-tenth:])
        )
        figure = f"{early:.0f}, {late:.0f}"
        report(f"  {name}: second tenth, last tenth", figure, "flat", late <= early + slack)


def report_rows(server: Any, bucket: str, clean: bytes, rows: int) -> None:
    def replies(output: bytes) -> dict[str, Any]:
        found = map(json.loads, output.splitlines())
        return {row["custom_id"]: row["response"]["body"]["choices"] for row in found}

    output = server.client.get_object(Bucket=bucket, Key="out.jsonl")["Body"].read()
    expected, saved = replies(clean), replies(output)
    counts = {
        "rows lost": sum(str(number) not in saved for number in range(rows)),
        "rows repeated": len(output.splitlines()) - len(saved),
        "rows unlike those of a clean run": sum(saved[key] != expected[key] for key in saved),
    }
    for name, count in counts.items():
        report(f"  {name}", f"{count} of {rows}", "0", not count)
    parts = server.client.list_objects_v2(Bucket=bucket, Prefix="out.jsonl.parts/")["KeyCount"]
    report("  parts left", str(parts), "0", not parts)


def run_stalls(server: Any) -> None:
    url, runs = server.upload(harness.smollm("360M")), []
    for odds in ({}, {"stall": 0.01}):
        with FaultProxy(server.port, odds, stall_seconds=5) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
            runs.append(run_apart(decoding, url))
        speed = f"{seconds_per_token(runs[-1]):.2f} s/token"
        report(f"SmolLM2-360M, {proxy.faults} of {proxy.requests} requests stalled", speed)
    if runs[0]["tokens"] != runs[1]["tokens"]:
        raise SystemExit("The stalls changed the tokens.")
    share = seconds_per_token(runs[0]) / seconds_per_token(runs[1])
    report("  throughput against the clean run", f"{share:.0%}", "80%", share > 0.8)


def main() -> None:
    harness.describe_machine()
    with harness.minio() as server:
        harness.run_parts({"stalls": run_stalls, "soak": run_soak}, server)


if __name__ == "__main__":
    main()
