"""A job never ends as if it had worked, and one row never keeps the others from being saved."""

import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from layerfeed.batch import backlog
from layerfeed.cli.main import main
from tests.cli.test_batch import after_each, batch, chat, choices, jsonl, parse, text  # noqa: F401
from tests.support.checkpoints import write_llama, write_tokenizer
from tests.support.fault_proxy import FaultProxy
from tests.support.prompts import write_long

# ruff: noqa: F811
GOOD = [text(f"good {n}", prompt=[5, 6 + n], max_tokens=2) for n in range(40)]


@pytest.fixture
def leave_free(monkeypatch):
    def set_to(size):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=int(size)))

    return set_to


def saved_ids(tmp_path):
    rows = parse((tmp_path / "out.jsonl").read_bytes())
    assert [row["error"] for row in rows] == [None] * len(rows)
    return sorted(row["custom_id"] for row in rows)


def ids_of(rows):
    return sorted(row["custom_id"] for row in rows)


def test_a_folder_resumes_with_its_output_inside(batch, tiny, tmp_path, capsys):
    rows = [*map(chat, range(6))]
    folder = tmp_path / "in"
    folder.mkdir()
    for number in range(3):
        (folder / f"{number}.jsonl").write_bytes(jsonl([*rows[number::3], b"bad"]))
    out = folder / "out.jsonl"
    command = ["batch", str(tiny), "-i", str(folder), "-o", str(out), "--device", "cpu"]
    assert main(command) == 0
    out.write_bytes(b"".join(out.read_bytes().splitlines(True)[:5]))
    capsys.readouterr()

    assert main(command) == 0
    errors = capsys.readouterr().err
    assert "Found 9 rows in 3 files, 0.jsonl to 2.jsonl" in errors
    assert "3 rows failed like this: Input line 3 of 0.jsonl: It is not valid JSON" in errors
    assert "9 of 9 rows are saved, 3 as errors. 4 were done now" in errors
    answers = [row for row in parse(out.read_bytes()) if row["custom_id"]]
    assert choices(answers) == choices(batch(rows))


def test_a_glob_that_the_shell_expanded(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["batch", "model", "-i", __file__, __file__, "-o", str(tmp_path / "out.jsonl")])
    assert "put a glob in quotes" in capsys.readouterr().err


def test_if_every_row_fails_so_does_the_job_on_every_run(batch, capsys):
    rows = [chat(0, messages=[]), *(chat(n, max_tokens=10**4 + n) for n in range(1, 12))]
    for _ in range(2):
        batch(rows, status=1)
        commonest, rarer, summary, error = capsys.readouterr().err.splitlines()[-4:]
        assert "11 rows failed like this: Input line 2: " in commonest
        assert "context of 2" in commonest
        assert '1 row failed like this: Input line 1: "messages" must be' in rarer
        assert summary.startswith("12 of 12 rows are saved, 12 as errors.")
        assert "Every row failed" in error


def test_a_row_that_the_context_allows_and_memory_does_not(batch, tmp_path, leave_free, capsys):
    folder = write_long(tmp_path / "model", max_position_embeddings=1 << 17)
    leave_free(30e6)
    rows = [text("long", prompt=[5] * 100_000, max_tokens=2), *GOOD]
    for _ in range(2):
        batch(rows, source=folder, status=1)
        assert "line 1 could not run. A prompt of 100,000 tokens" in capsys.readouterr().err
        assert saved_ids(tmp_path) == ids_of(GOOD)


@pytest.mark.parametrize("most_tokens", [10**6, 2000], ids=["all wait", "too many to wait"])
def test_large_rows_start_once_the_others_are_saved(
    batch, tmp_path, leave_free, after_each, monkeypatch, most_tokens
):
    """So if the system kills the process for one, the others are not lost."""
    folder = write_long(tmp_path / "model")
    monkeypatch.setattr(backlog, "_MOST_TOKENS", most_tokens)
    leave_free(20e6)
    saved_at_start = {}

    def note(ids):
        if ids[0, 0] > 100 and ids.shape[1] > 1:
            saved = (tmp_path / "out.jsonl").read_bytes().count(b'"good ')
            saved_at_start.setdefault(int(ids[0, 0]), saved)

    after_each(torch.nn.Embedding, note)
    large = [text(str(n), prompt=[n] * 10 * n, max_tokens=1) for n in (170, 150)]
    batch([*large, *GOOD], "--max-active", "16", source=folder)
    assert saved_ids(tmp_path) == ids_of([*large, *GOOD])
    assert saved_at_start[170] == 40
    assert (saved_at_start[150] == 40) == (most_tokens > 2000)


def test_a_reply_that_may_outgrow_the_memory_is_named(batch, tmp_path, capsys):
    write_tokenizer(write_llama(tmp_path / "model", kind="bloom"))  # It has no context length.
    config = tmp_path / "model" / "generation_config.json"
    config.write_text('{"eos_token_id": 2, "sequence_bias": [[[2], 100.0]]}')
    rows = [text("endless", max_tokens=10**400), *GOOD]
    assert batch(rows, source=tmp_path / "model")[-1]["custom_id"] == "endless"
    assert "Input line 1 starts now. It may need" in capsys.readouterr().err
    assert saved_ids(tmp_path) == ids_of(rows)


def test_rows_that_fail_against_the_estimate_hold_up_no_others(batch, tmp_path, after_each, capsys):
    tried = set()

    def refuse_wide(ids):
        if ids.shape[1] > 20:
            tried.add(int(ids[0, 0]))
            torch.empty(1 << 55)

    after_each(torch.nn.Embedding, refuse_wide)
    wide = [text(str(n), prompt=[n] * 30) for n in range(10, 22)]
    batch([*wide, *GOOD[:3]], "--max-active", "1", status=1)
    assert "line 1 and 11 more could not run" in capsys.readouterr().err
    assert saved_ids(tmp_path) == ids_of(GOOD[:3])
    assert tried == set(range(10, 18))  # Then it is clear that the rest would fail too.


def test_the_row_on_which_a_device_fails_is_named(batch, tmp_path, after_each, capsys):
    def fail_wide(ids):
        if ids.shape[1] > 20:
            raise RuntimeError("CUDA error: invalid configuration argument")

    after_each(torch.nn.Embedding, fail_wide)
    batch([GOOD[0], text("wide", prompt=[5] * 30)], "--max-active", "1", status=1)
    assert "Input line 2 (30 tokens) was running at the failure" in capsys.readouterr().err
    assert saved_ids(tmp_path) == ids_of(GOOD[:1])


def python(code, *arguments, **environment):
    """Start a program whose time for stopping is short."""
    # The last words get as long as they need, so that a busy machine cannot cut them off.
    times = "stop_signals.GRACE_SECONDS = 0.3\nstop_signals._LAST_WORDS_SECONDS = 50"
    code = f"from layerfeed.cli import stop_signals\n{times}\n{code}"
    command = [sys.executable, "-c", code, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def terminate(worker):
    """Send SIGTERM, and return what it wrote to stderr. It must end without further help."""
    worker.terminate()
    try:
        return worker.communicate(timeout=60)[1]
    finally:
        worker.kill()


STUCK = {
    "before the job": "print(flush=True); threading.Event().wait()",
    # No Python handler can run on a main thread that native code holds.
    "in native code": "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
    "print(flush=True); threading.Event().wait()",
    "in the teardown": "import time; time.stuck = type('', (), {'__del__': lambda _, "
    "sleep=time.sleep: sleep(600)})(); print(flush=True); threading.Event().wait()",
    "at exit": "threading.Thread(target=threading.Event().wait).start(); "
    "print(flush=True); threading.Event().wait()",
}


@pytest.mark.skipif(os.name == "nt", reason="There SIGTERM cannot be caught")
@pytest.mark.parametrize("where", STUCK)
def test_sigterm_ends_a_process_wherever_it_is_stuck(where):
    worker = python(f"import signal, threading\nwith stop_signals.StopSignals(): {STUCK[where]}")
    worker.stdout.readline()
    terminate(worker)
    assert worker.returncode == 128 + signal.SIGTERM


@pytest.mark.skipif(os.name == "nt", reason="There SIGTERM cannot be caught")
def test_sigterm_during_a_write_on_a_frozen_link(tiny, tmp_path, s3, capsys):
    bucket = s3.new_bucket()
    (tmp_path / "in.jsonl").write_bytes(jsonl(GOOD[:4]))
    places = ["-i", str(tmp_path / "in.jsonl"), "-o", f"s3://{bucket}/out.jsonl"]
    command = ["batch", str(tiny), *places, "--max-active", "1", "--device", "cpu"]
    is_frozen = threading.Event()

    def freeze_at_the_third_row(request):
        if b'"good 2"' in request.body:
            is_frozen.set()
        return "freeze" if is_frozen.is_set() else None

    with FaultProxy(s3.port) as proxy:
        proxy.script = freeze_at_the_third_row
        program = "from layerfeed.cli.main import main\nraise SystemExit(main())"
        worker = python(
            program, *command, AWS_ENDPOINT_URL=proxy.url, LAYERFEED_RETRY_SECONDS="600"
        )
        while not is_frozen.wait(0.1):
            assert worker.poll() is None, worker.communicate()
        errors = terminate(worker)
    assert worker.returncode == 128 + signal.SIGTERM
    assert "2 of 4 rows are saved, 0 as errors. The work in flight did not stop in time" in errors
    assert main(command) == 0
    assert "4 of 4 rows are saved, 0 as errors. 2 were done now" in capsys.readouterr().err


@pytest.mark.usefixtures("s3")
@pytest.mark.parametrize("flag", ["-i", "-o"])
def test_keys_in_an_s3_url_are_not_shown(flag, tiny, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_bytes(jsonl([text("a")]))
    places = {"-i": tmp_path / "in.jsonl", "-o": tmp_path / "out.jsonl"}
    places[flag] = "s3://KEY:hunter2@bucket/rows.jsonl"
    assert main(["batch", str(tiny), *(str(word) for pair in places.items() for word in pair)]) == 1
    shown = capsys.readouterr().err
    assert "An S3 URL cannot hold a key" in shown
    assert "hunter2" not in shown
