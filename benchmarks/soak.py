"""A long run through a faulty proxy in front of MinIO, and the cost of stalled requests."""

import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token
from tests.support.fault_proxy import FaultProxy

REQUESTS = 100_000
MIXED = dict.fromkeys(("cut", "stall", "reset", "shift", "500", "503"), 0.02 / 6)


def soak(url: str, folder: str) -> dict[str, Any]:
    import psutil
    import torch

    from layerfeed import AutoModel
    from tests.support.checkpoints import IDS, reference_logits

    torch.set_num_threads(1)
    ids = IDS[:1, :2]
    expected, process = reference_logits(folder, ids), psutil.Process()
    model = AutoModel.from_pretrained(url, device="cpu", host_memory="300kB", exact=True)
    samples, wrong = [], 0
    while model.feed.stats().requests < REQUESTS:
        wrong += not torch.equal(model(input_ids=ids).logits, expected)
        samples.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))
    return {"samples": samples, "wrong": wrong, "retries": model.feed.stats().retries}


def decoding(url: str) -> dict[str, Any]:
    from layerfeed import AutoModel

    return decode(AutoModel.from_pretrained(url, device="cpu", host_memory="300MB"), 40)


def run_soak(server: Any) -> None:
    from tests.support.checkpoints import write_llama

    with tempfile.TemporaryDirectory() as folder, FaultProxy(server.port, MIXED) as proxy:
        url = server.upload(write_llama(Path(folder), num_hidden_layers=48, shard_size="1MB"))
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        run = run_apart(soak, url, folder)
    samples = run["samples"]
    report("range requests, faults, retries", f"{proxy.requests}, {proxy.faults}, {run['retries']}")
    report("  passes with other logits", f"{run['wrong']} of {len(samples)}", "0", not run["wrong"])
    tenth = len(samples) // 10
    for column, (name, slack) in enumerate([("RSS in MB", 20), ("threads", 8), ("descriptors", 8)]):
        early, late = (
            max(sample[column] for sample in part)
            for part in (samples[tenth : 2 * tenth], samples[-tenth:])
        )
        figure = f"{early:.0f}, {late:.0f}"
        report(f"  {name}: second tenth, last tenth", figure, "flat", late <= early + slack)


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
        run_stalls(server)
        run_soak(server)


if __name__ == "__main__":
    main()
