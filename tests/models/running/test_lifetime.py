"""Threads, signals, forks and shutdown."""

import asyncio
import gc
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from layerfeed import AutoModel, LayerfeedError
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import IDS, assert_right, greedy, reference, reference_logits
from tests.support.file_server import silence


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("layerfeed")]


@pytest.mark.parametrize("how", ["close", "close on a thread named like ours", "collect"])
@pytest.mark.parametrize("where", ["local", "http", "s3"])
def test_everything_is_released(server, s3, how, where):
    source = {"local": server.folder, "http": server.url, "s3": s3.upload(server.folder)}[where]
    gc.collect()
    descriptors = psutil.Process().num_fds()
    model = AutoModel.from_pretrained(source, device="cpu", host_memory="400kB")
    greedy(model)
    queue = runtime_of(model).pipeline.lender._queue
    memory = [weakref.ref(part.buffer.obj) for part in (queue.ring_memory, queue.resident_memory)]
    assert our_threads()
    del queue
    if how == "close on a thread named like ours":
        closer = threading.Thread(target=model.feed.close, name="layerfeed-batch")
        closer.start()
        closer.join()
    elif how == "close":
        model.feed.close()
        model.feed.close()
        with pytest.raises(LayerfeedError, match="closed"):
            model(input_ids=IDS)
        with pytest.raises(LayerfeedError, match="closed"):
            model.lm_head(torch.ones(64))
    else:
        del model
        gc.collect()
    assert our_threads() == []
    gc.collect()
    assert [pages() for pages in memory] == [None, None]
    assert eventually(lambda: psutil.Process().num_fds() <= descriptors)


def test_a_failed_open_leaves_nothing(stream, server):
    with pytest.raises(LayerfeedError):
        stream(server.url, host_memory=1)
    assert our_threads() == []


def test_an_idle_model_makes_no_requests(stream, server, monkeypatch):
    """Once the read-ahead for the next pass has ended, not one more request may come."""
    # The loser of a hedged read could reach the server after that read has ended.
    monkeypatch.setattr("layerfeed.storage.network.retry._MOST_HEDGES", 0)
    model = stream(server.url, host_memory="400kB")
    greedy(model)

    def has_nothing_in_flight():
        before = model.feed.stats().read_seconds  # It grows while any request is in flight.
        time.sleep(0.001)
        return model.feed.stats().read_seconds == before

    # The loop works in order, so after this it has begun the reads that the last pass asked for.
    runtime_of(model).pipeline.source.loop.run(asyncio.sleep(0))
    assert eventually(has_nothing_in_flight)
    requests = len(server.requests)
    time.sleep(1)
    assert len(server.requests) == requests


def test_exit_without_close_while_reads_are_stalled(server, tmp_path):
    program = (
        "import sys, torch, threading; from layerfeed import AutoModel\n"
        f"model = AutoModel.from_pretrained({server.url!r}, device='cpu', host_memory='400kB')\n"
        "model(torch.tensor([[5]])); print(flush=True); input()\n"
        "from layerfeed.models.running.feed import runtime_of\n"
        "pipeline = runtime_of(model).pipeline; pipeline.lender.reset()\n"
        "pipeline.lender._read_ahead([]); input()\n"
    )
    (temporary := tmp_path / "tmp").mkdir()
    child = subprocess.Popen(
        [sys.executable, "-X", "dev", "-c", program],
        env=os.environ | {"TMPDIR": str(temporary)},
        text=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    )
    child.stdout.readline()
    stalled = server.fail(10**9, silence)
    print(file=child.stdin, flush=True)
    assert eventually(lambda: stalled)
    errors = child.communicate("\n", timeout=40)[1]
    assert child.returncode == 0
    assert "Traceback" not in errors
    assert "unclosed" not in errors
    assert list(temporary.glob("layerfeed-*")) == []


def test_close_from_another_thread_ends_a_stalled_pass(stream, server):
    model = stream(server.url)
    stalled = server.fail(10**9, silence)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model, input_ids=IDS)
        assert eventually(lambda: stalled)
        model.feed.close()
        with pytest.raises(LayerfeedError, match="closed"):
            call.result(30)


@pytest.mark.parametrize("options", [{"host_memory": "400kB"}, {"dtype": "float64"}], ids=str)
def test_ctrl_c_at_any_line_and_the_next_call_is_right(stream, tiny, options):
    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if "layerfeed" not in frame.f_globals.get("__name__", ""):
                return None
            if event == "line" and (lines := lines - 1) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    expected, chance, interrupted = (
        reference_logits(tiny, dtype=options.get("dtype")),
        random.Random(0),
        0,
    )
    for _ in range(12):
        model = stream(tiny, **{"host_memory": "auto"} | options)
        for _ in range(6):
            sys.settrace(interrupt_after(chance.randint(30, 6000)))
            try:
                model(input_ids=IDS)
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.settrace(None)
                torch.set_grad_enabled(True)
            assert torch._C._is_torch_function_enabled()
        torch.testing.assert_close(model(input_ids=IDS).logits, expected)
        model.feed.close()
    assert interrupted > 30


def test_inside_a_running_event_loop(stream, server):
    async def main():
        assert_right(stream(server.url), server.folder)

    asyncio.run(main())


def test_from_several_threads(stream, tiny):
    model, loaded = stream(tiny, exact=True), reference(tiny)
    prompts = [IDS[:1, :length] for length in (3, 12, 7, 5)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: greedy(model, ids), prompts))
    assert [r.tolist() for r in results] == [greedy(loaded, ids).tolist() for ids in prompts]


def test_opening_from_several_threads(stream, tiny):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda dtype: stream(tiny, dtype=dtype), ["float64", None] * 3))
    assert torch.get_default_dtype() == torch.float32
    assert [model.dtype for model in models] == [torch.float64, torch.float32] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("host_memory", ["min", "auto"])
def test_after_a_fork_the_child_raises_and_the_parent_goes_on(stream, server, host_memory):
    model = stream(server.url, host_memory=host_memory)
    model(input_ids=IDS)
    if (child := os.fork()) == 0:
        refusals = 0
        try:
            for call in (lambda: model(input_ids=IDS), lambda: model.lm_head(torch.ones(64))):
                with pytest.raises(LayerfeedError, match="fork"):
                    call()
                refusals += 1
            model.feed.close()
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert_right(model, server.folder)
    assert model.tokenizer.chat_template
