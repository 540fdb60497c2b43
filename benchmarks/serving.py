"""The server: many clients against `layerfeed batch`, a conversation, and a long run.

`python -m benchmarks.serving [NAME ...]` runs the parts that are named, or else all of `PARTS`.
The first two read SmolLM2-360M from MinIO over the shaped link, in 100 MB.
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoTokenizer

from benchmarks import batch, harness, soak
from benchmarks.harness import report, run_apart
from benchmarks.s3_link import RATE
from layerfeed import AutoModel
from layerfeed.api.auto_model import open_for_batch
from layerfeed.batch.jobs.input import Input
from layerfeed.batch.jobs.request_job import RequestJob
from tests.support.checkpoints import reference, write_confident
from tests.support.engine import watch_calls
from tests.support.serving import Endpoint, added_up, events_in, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
OPTIONS = {"device": "cpu", "host_memory": "100MB"}
FLAGS = ("--device", "cpu", "--host-memory", "100MB")
NO_END = {"logit_bias": {"2": -100}}  # The end token of SmolLM2, and of the tiny models.
TURNS = (
    "I am planning a week in Lisbon in May, with two children. What should we see first?",
    "The younger one is six and tires quickly. Which of those places is the easiest to reach?",
    "We would like one day at the sea as well. Which beach can we get to by train?",
    "What should we eat there, given that the older child does not like fish at all?",
    "Thank you. Please sum up the whole plan in a few short lines that I can print out.",
)
SOAK_CLIENTS = 16
Body = dict[str, Any]


@contextlib.contextmanager
def over_the_link(folder: Path | None) -> Iterator[str]:
    with harness.minio() as server:
        url = server.upload(folder or harness.smollm("360M"))
        with harness.shaped(server, RATE):
            yield url


@contextlib.contextmanager
def command(source: str | Path, *flags: str) -> Iterator[tuple[Endpoint, psutil.Process]]:
    """`layerfeed serve` in a process of its own, which SIGTERM must end cleanly."""
    arguments = [sys.executable, "-m", "layerfeed", "serve", source, "--port", "0", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            if not line:
                raise SystemExit("The server did not start.")
            yield Endpoint(line.split()[-1].removesuffix("/v1")), psutil.Process(process.pid)
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"The server ended with the status {process.returncode}.")


def by_clients(url: str, bodies: list[Body]) -> dict[str, Any]:
    """Each reply is streamed over its own connection, from a server that has just started."""

    def new_tokens(body: Body) -> int:
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        return events_in(served.send(CHAT, streamed).data)[-1]["usage"]["completion_tokens"]

    with command(url, *FLAGS) as (served, _), ThreadPoolExecutor(len(bodies)) as clients:
        began = time.perf_counter()
        tokens = sum(clients.map(new_tokens, bodies))
        seconds = time.perf_counter() - began
        return {"tokens": tokens, "seconds": seconds, "passes": int(served.metric("passes_total"))}


def by_batch(url: str, bodies: list[Body]) -> dict[str, Any]:
    """The job of `layerfeed batch`. As for the server, opening the model is not timed."""
    with tempfile.TemporaryDirectory() as work:
        lines = (json.dumps({"custom_id": n, "body": body}) for n, body in enumerate(bodies))
        Path(work, "in.jsonl").write_text("\n".join(lines))
        model = open_for_batch(url, OPTIONS, rows=len(bodies))
        job = RequestJob(model, Input(f"{work}/in.jsonl", {}), f"{work}/out.jsonl", {})
        began = time.perf_counter()
        job.run(len(bodies))
        seconds = time.perf_counter() - began
        job.close()
    return {"tokens": job.meter.done.new, "seconds": seconds, "passes": model.feed.stats().passes}


def many_clients(folder: Path | None = None, count: int = 64, rounds: int = 2) -> None:
    """The two take turns, since the machine's speed drifts."""
    bodies = [{"messages": chat, "max_tokens": 16} | NO_END for chat in batch.chats(count)]
    runs: dict[str, list[dict[str, Any]]] = {"layerfeed batch": [], "the server": []}
    with over_the_link(folder) as url:
        for _ in range(rounds):
            runs["layerfeed batch"].append(run_apart(by_batch, url, bodies))
            runs["the server"].append(by_clients(url, bodies))
    speeds = []
    for name, of_one in runs.items():
        for run in of_one:
            if run["tokens"] != 16 * count:
                raise SystemExit(f"{name} gave {run['tokens']} tokens, and not {16 * count}.")
            figure = f"{run['tokens'] / run['seconds']:.1f} tokens/s, {run['passes']} passes"
            report(f"{count} chats of 16 tokens by {name}", figure)
        speeds.append(statistics.mean(run["tokens"] / run["seconds"] for run in of_one))
    passes = max(run["passes"] for run in runs["the server"])
    report("  most passes of the server", str(passes), "20", passes <= 20)
    share = speeds[1] / speeds[0]
    report("  its speed against the batch", f"{share:.0%}", "90%", share >= 0.9)


def converse(url: str) -> list[dict[str, int]]:
    """The usage of each turn, with the tokens that went through the first layer for it."""
    model = AutoModel.from_pretrained(url, **OPTIONS)
    calls = watch_calls(model)
    chat, turns = [], []
    with serving(model) as served:
        for question in TURNS:
            chat.append({"role": "user", "content": question})
            calls.clear()
            response = json.loads(served.send(CHAT, {"messages": chat, "max_tokens": 16}).data)
            chat.append(response["choices"][0]["message"])
            turns.append(response["usage"] | {"computed": sum(map(sum, calls.values()))})
    return turns


def fifth_turn(folder: Path | None = None) -> None:
    """A turn's new tokens are those by which it makes the conversation longer."""
    with over_the_link(folder) as url:
        *_, fourth, fifth = run_apart(converse, url)
    new = fifth["total_tokens"] - fourth["total_tokens"]
    report("the fifth turn: tokens in all, new tokens", f"{fifth['total_tokens']}, {new}")
    ratio = fifth["computed"] / new
    report(f"  {fifth['computed']} tokens computed", f"{ratio:.2f}x", "1.1x", ratio <= 1.1)


def random_request(chance: random.Random) -> tuple[str, Body]:
    text = " ".join(chance.choices(batch.THINGS, k=chance.randint(1, 8)))
    body = {"max_tokens": chance.randint(1, 12), "stream": chance.random() < 0.5}
    if chance.random() < 0.5:
        return TEXT, body | {"prompt": text}
    return CHAT, body | {"messages": [{"role": "user", "content": text}]}


def text_of(served: Endpoint, path: str, body: Body) -> str | None:
    response = served.send(path, body)
    if response.status != 200:
        return None
    data = response.data
    (choice,) = added_up(events_in(data)) if body["stream"] else json.loads(data)["choices"]
    return choice["text"] if path == TEXT else choice["message"]["content"]


def misbehave(served: Endpoint, path: str, body: Body, way: int) -> bool:
    """Send a request that is malformed or cut off. False if a malformed one is not refused."""
    data = json.dumps(body).encode()
    endless = body | NO_END | {"max_tokens": 1500}
    match way % 7:
        case 0:
            return served.send(path, data[:-3]).status == 400
        case 1:
            return served.send(path, body | {"temperature": "hot"}).status == 400
        case 2:
            return served.send(path, data, {"Content-Length": str(10**9)}).status == 413
        case 3:
            served.begin(path, data[:-3], {"Content-Length": str(len(data))}).close()
        case 4:
            served.begin(path, endless).close()
        case 5:
            with contextlib.closing(served.begin(path, endless | {"stream": False})):
                time.sleep(0.2)
        case 6:
            with contextlib.closing(served.begin(path, endless | {"stream": True})) as connection:
                connection.getresponse().readline()
    return True


def replies_of_transformers(folder: Path, requests: list[tuple[str, Body]]) -> Iterator[str]:
    loaded, tokenizer = reference(folder), AutoTokenizer.from_pretrained(folder)
    for path, body in requests:
        if path == TEXT:
            ids = tokenizer.encode(body["prompt"])
        else:
            ids = tokenizer.apply_chat_template(body["messages"])["input_ids"]
        options = {"max_new_tokens": body["max_tokens"], "do_sample": False}
        reply = loaded.generate(torch.tensor([ids]), **options)[0, len(ids) :]
        yield tokenizer.decode(reply, skip_special_tokens=True)


def long_run(count: int = 2000) -> None:
    """Every tenth request is a bad one. The prefix cache is small, so that it is full early."""
    chance = random.Random(0)
    requests = [random_request(chance) for _ in range(count)]
    flags = ("--device", "cpu", "--host-memory", "min", "--prefix-cache", "2MB")
    samples = []

    def send(number: int) -> str | bool | None:
        samples.append(soak.usage_of(process))
        if number % 10:
            return text_of(served, *requests[number])
        return misbehave(served, *requests[number], way=number // 10)

    with tempfile.TemporaryDirectory() as work:
        folder = write_confident(Path(work))
        with command(folder, *flags) as (served, process), ThreadPoolExecutor(SOAK_CLIENTS) as pool:
            found = list(pool.map(send, range(count)))
            served.wait_for("queue_rows", 0)
            left = served.metric("active_rows") + served.metric("queue_tokens")
            gone = served.metric("requests_total", status="499")
        refused = found[::10]
        del found[::10], requests[::10]
        expected = replies_of_transformers(folder, requests)
        wrong = sum(one != other for one, other in zip(found, expected, strict=True))

    report(f"{count:,} requests: bad ones, clients that left", f"{len(refused)}, {gone:.0f}")
    report("  replies unlike transformers'", f"{wrong} of {len(found):,}", "0", not wrong)
    report("  malformed ones that were not refused", str(refused.count(False)), "0", all(refused))
    report("  rows and tokens held at the end", f"{left:.0f}", "0", not left)
    soak.report_flatness(samples)


PARTS: dict[str, Callable[..., None]] = {
    "clients": many_clients,
    "turns": fifth_turn,
    "soak": long_run,
}

if __name__ == "__main__":
    harness.describe_machine()
    harness.run_parts(PARTS)
