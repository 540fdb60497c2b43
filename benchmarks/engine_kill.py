"""`layerfeed batch` after `kill -9` half way: the passes of the rerun, and its texts."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from benchmarks import harness
from benchmarks.engine_rows import BUDGET, passages
from benchmarks.harness import report

if TYPE_CHECKING:
    from layerfeed import Feed

NEVER_END = {"logit_bias": {"2": -100}}  # That is SmolLM2's end token.


def kill_after(feed: "Feed", passes: int) -> None:
    while feed.stats().passes < passes:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(passes: int, arguments: list[str]) -> None:
    """Run the command in this process, since its passes cannot be counted from outside."""
    from layerfeed.api import auto_model
    from layerfeed.cli.main import main

    open_for_batch = auto_model.open_for_batch

    def open_and_watch(*args: Any, **kwargs: Any) -> Any:
        model = open_for_batch(*args, **kwargs)
        threading.Thread(target=kill_after, args=(model.feed, passes), daemon=True).start()
        return model

    with mock.patch.object(auto_model, "open_for_batch", open_and_watch):
        main(arguments)


def run_module(module: str, arguments: list[str], expected_status: int) -> tuple[str, float]:
    """Run it in a new process, and return its stderr and its seconds."""
    command = [sys.executable, "-m", module, *arguments]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True, check=False)
    if done.returncode != expected_status:
        raise SystemExit(f"{module} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stderr, time.perf_counter() - began


def run_to_the_end(name: str, arguments: list[str]) -> int:
    """Run the command, and return the passes that its summary gives."""
    summary, seconds = run_module("layerfeed", arguments, 0)
    found = re.search(r"in ([\d,]+) pass", summary)
    if not found:
        raise SystemExit(f"The summary gives no passes:\n{summary}")
    passes = int(found[1].replace(",", ""))
    report(name, f"{passes} passes, {seconds:.0f} s")
    return passes


def write_requests(path: Path, prompts: list[list[int]], new_tokens: int) -> None:
    with path.open("w") as file:
        for number, ids in enumerate(prompts):
            body = {"prompt": ids, "max_tokens": new_tokens, "temperature": 0, **NEVER_END}
            request = {"custom_id": f"r{number}", "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)


def read_texts(path: Path, new_tokens: int) -> list[tuple[str, str]]:
    """The id and the text of each row, sorted. Every row must have run to its limit."""
    texts = []
    for line in path.read_bytes().splitlines():
        row = json.loads(line)
        if row["error"]:
            raise SystemExit(f"A row failed: {row['error']}")
        body = row["response"]["body"]
        if body["usage"]["completion_tokens"] != new_tokens:
            raise SystemExit(f"Row {row['custom_id']} does not have {new_tokens} new tokens.")
        texts.append((row["custom_id"], body["choices"][0]["text"]))
    return sorted(texts)


def compare(size: str = "360M", count: int = 8, new_tokens: int = 200) -> None:
    folder = harness.smollm(size)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        requests = Path(work, "in.jsonl")
        whole_output = Path(work, "whole.jsonl")
        resumed_output = Path(work, "resumed.jsonl")
        write_requests(requests, passages(folder, [20] * count), new_tokens)
        command = ["batch", str(folder), "-i", str(requests), "--device", "cpu"]
        command += ["--dtype", "float32", "--host-memory", BUDGET]

        name = f"{count} rows of {new_tokens} new tokens, a whole run"
        whole = run_to_the_end(name, [*command, "-o", str(whole_output)])
        expected = read_texts(whole_output, new_tokens)

        command += ["-o", str(resumed_output)]
        _, seconds = run_module(__name__, [str(whole // 2), *command], -signal.SIGKILL)
        report("  a run that is killed", f"{whole // 2} passes, {seconds:.0f} s")
        rerun = run_to_the_end("  its rerun", command)
        is_same = read_texts(resumed_output, new_tokens) == expected

    report("  passes against the whole run", f"{rerun / whole:.0%}", "65%", rerun <= 0.65 * whole)
    report("  the same texts", str(is_same), "the same", is_same)


if __name__ == "__main__":
    run_until_killed(int(sys.argv[1]), sys.argv[2:])
