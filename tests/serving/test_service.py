"""Rows of many callers, and the conversations that the service keeps."""

import queue
import threading
import time
from dataclasses import replace

import pytest
import torch

from layerfeed import embed, generate_batch
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.models import compat
from layerfeed.serving.service import Service, UnavailableError
from tests.support.checkpoints import reference, write_llama, write_tokenizer
from tests.support.drafts import slow_link
from tests.support.engine import (
    GATED_DELTA,
    KINDS_OF_ATTENTION,
    assert_greedy,
    branching,
    watch_calls,
)
from tests.support.file_server import Response
from tests.support.recurrent import build_recurrent
from tests.support.service import LETTERS, reply_to, results_of, row_for

GREEDY = {"temperature": 0}
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
needs_recurrence = pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs 5.27")


def computed(calls):
    """The tokens that the hook has seen since the last time."""
    total = sum(map(sum, calls.values()))
    calls.clear()
    return total


def table_of(service):
    return service._threads[service.generating]._engine._cache.table


@pytest.fixture(scope="module")
def hybrid(ram):
    write_tokenizer(folder := write_llama(ram / "served-hybrid", **GATED_DELTA))
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {},
        KINDS_OF_ATTENTION["sliding"],
        pytest.param(GATED_DELTA, marks=[needs_recurrence, pytest.mark.filterwarnings("ignore")]),
    ],
)
def test_a_later_turn_computes_only_its_new_tokens(stream, ram_path, fields):
    write_tokenizer(write_llama(ram_path, **fields))
    model, loaded = stream(ram_path, host_memory="auto"), reference(ram_path)
    calls = watch_calls(model)
    conversations = branching(3, shared=0, own=1)
    with Service(model) as service:
        for turn in range(3):
            for number, earlier in enumerate(conversations):
                ids = earlier + [10 + turn + number] * 40
                row, completion = reply_to(service, ids, 3, **GREEDY)
                assert_greedy([completion], loaded, [ids])
                assert computed(calls) == row.computed_tokens
                if turn:  # The last token of a reply has not been through the model yet.
                    assert row.reused_tokens == len(earlier) - 1
                    assert row.computed_tokens == 40 + len(completion.token_ids)
                conversations[number] = ids + completion.token_ids


@needs_recurrence
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ending", "opening"),
    [("", ""), ("Go:", "Go:"), ("{{ '<think>' if thinks }}", "<think>")],
)
def test_a_recurrent_model_goes_on_from_a_reply_that_the_template_rewrites(
    stream, hybrid, ending, opening
):
    model = stream(hybrid, host_memory="auto")
    model.tokenizer.chat_template = CHAT + ending
    thinking = {"chat_template_kwargs": {"thinks": True}} if "thinks" in ending else {}
    chat = [{"role": "user", "content": "a" * 50}]
    with Service(model) as service:
        first, completion = reply_to(service, chat, 2, **GREEDY, **LETTERS, **thinking)
        assert model.feed.stats().passes == 2 + bool(opening)
        chat += [{"role": "assistant", "content": "!"}, {"role": "user", "content": "b"}]
        second, completion = reply_to(service, chat, 2, **GREEDY)
    assert second.reused_tokens == len(first.ids) - len(opening)
    assert_greedy([completion], reference(hybrid), [second.ids])


@needs_recurrence
@pytest.mark.filterwarnings("ignore")
def test_the_oldest_recurrent_state_goes_when_the_budget_is_full(stream, ram_path, caplog):
    """LFM2's states are those of convolutions alone."""
    build_recurrent("lfm2").save_pretrained(ram_path)
    write_tokenizer(ram_path)
    model = stream(ram_path, host_memory="auto")
    with Service(model, prefix_cache=MemoryEstimate.of(model).footprint.per_state):
        assert "no room for a recurrent state" in caplog.text
    with Service(model) as service:
        service._retention = replace(service._retention, states=2)
        for ids in ([10] * 40, [11] * 40, [12] * 40, [13] * 5):  # The last is not worth keeping.
            reply_to(service, ids, 1, **GREEDY)
        for number, reused in [(11, 40), (10, 0)]:
            row, completion = reply_to(service, [number] * 41, 1, **GREEDY)
            assert row.reused_tokens == reused
            assert_greedy([completion], reference(ram_path), [row.ids])


def test_rows_that_arrive_close_together_share_their_first_pass(stream, tiny, monkeypatch):
    monkeypatch.setattr("layerfeed.batch.engines.thread._REFILL_SECONDS", 1.0)
    model, updates = stream(tiny, host_memory="auto"), queue.SimpleQueue()
    with Service(model) as service:
        for row in [row_for(service, [number], 1) for number in (5, 6, 7)]:
            service.submit(service.generating, [row], updates.put)
            time.sleep(0.05)
        assert all(updates.get().result for _ in range(3))
    assert model.feed.stats().passes == 1


def test_the_oldest_conversation_goes_when_the_budget_is_full(stream, tiny):
    model, loaded = stream(tiny, host_memory="auto"), reference(tiny)
    per_token = Budget.of(MemoryEstimate.of(model)).slot + 256
    prompts = [[number] * 50 for number in range(10, 30)]
    with Service(model, prefix_cache=160 * per_token) as service:
        for ids in prompts:
            reply_to(service, ids, 1, **GREEDY)
            assert reply_to(service, prompts[0], 1, **GREEDY)[0].reused_tokens == 49
        assert table_of(service).size <= 160 + 50 + 1
        for ids, reused in [(prompts[-2], 49), (prompts[1], 0)]:
            row, completion = reply_to(service, ids, 2, **GREEDY)
            assert row.reused_tokens == reused
            assert_greedy([completion], loaded, [ids])


def test_a_budget_of_0_keeps_nothing(stream, target, draft):
    model = stream(target, host_memory="auto", draft=draft, draft_policy=slow_link())
    with Service(model, prefix_cache=0) as service:
        for _ in range(2):
            row, completion = reply_to(service, [7] * 20, 8, **GREEDY)
            assert row.reused_tokens == 0
            assert_greedy([completion], reference(target), [row.ids], tolerance=2e-3)
    assert model.feed.stats().tokens_per_pass > 2


def test_a_budget_beyond_the_free_memory_is_cut_with_a_warning(shared_model, caplog):
    with Service(shared_model, prefix_cache=10**15):
        assert "The prefix cache gets" in caplog.text


def test_a_model_that_keeps_its_own_cache_is_served_with_a_warning(stream, ram_path, caplog):
    write_tokenizer(write_llama(ram_path, kind="bloom"))
    model = stream(ram_path, host_memory="auto", draft="lookup")
    prompts = branching(3, shared=4, own=4)
    with Service(model) as service:
        completions = results_of(service, [row_for(service, ids, 3, **GREEDY) for ids in prompts])
    assert_greedy(completions, reference(ram_path), prompts)
    assert "Each turn computes its whole conversation again, because" in caplog.text
    assert "without the draft: the model's attention is not of the usual kind" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["tiny", pytest.param("hybrid", marks=needs_recurrence)])
def test_a_cancelled_row_stops_and_leaves_its_tokens_for_the_next_turn(stream, request, kind):
    folder = request.getfixturevalue(kind)
    model = stream(folder, host_memory="auto")
    with Service(model) as service:
        row, heard = row_for(service, [7] * 40, 1000, **GREEDY, **LETTERS), queue.SimpleQueue()

        def cancel_at_the_third(update):
            if len(row.progress.token_ids) == 3:
                service.cancel([row])
                heard.put(update)

        service.submit(service.generating, [row], cancel_at_the_third)
        heard.get()
        assert service.active_rows == 0
        ids = [*row.ids, *row.progress.token_ids, 9]
        later, completion = reply_to(service, ids, 1, **GREEDY)
        assert (later.reused_tokens, model.feed.stats().passes) == (42, 4)
        assert table_of(service).held == 0
    assert_greedy([completion], reference(folder), [ids])


def test_it_embeds_beside_generating_and_a_bad_listener_harms_nobody(stream, tiny, caplog):
    model = stream(tiny)
    with Service(model) as service:
        service.submit(service.generating, [row_for(service, [5, 6], 9)], lambda _: 1 / 0)
        (vector,) = results_of(service, [service.embedding.row(None, "abc")], service.embedding)
        _, completion = reply_to(service, [8, 9], 12, **GREEDY, **LETTERS)
    torch.testing.assert_close(vector, embed(model, ["abc"])[0])
    assert completion.text == generate_batch(model, [[8, 9]], max_new_tokens=12, **LETTERS)[0].text
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("has_a_request_met_it", [True, False])
def test_it_recovers_from_a_fault_of_the_store(stream, tiny, server, has_a_request_met_it):
    model = stream(server.url)
    with Service(model) as service:
        ready, refused = threading.Event(), threading.Event()

        def refuse(request, _):
            if request.is_for_weights and ready.is_set():
                refused.set()
                return Response(403)
            return None

        server.fault = refuse
        reply_to(service, [5, 6], 2, **GREEDY)
        if has_a_request_met_it:
            ready.set()
            _, error = reply_to(service, [5, 6], 2, **GREEDY)
            assert isinstance(error, UnavailableError)
            assert "403" in str(error)
        else:  # Only the reads ahead of the next pass fail, while nobody waits for them.
            hook = model.lm_head.register_forward_hook(lambda *_: ready.set())
            reply_to(service, [5, 6], 1, **GREEDY)
            refused.wait()
            hook.remove()
        ready.clear()
        _, completion = reply_to(service, [5, 6, 7], 2, **GREEDY)
        assert_greedy([completion], reference(tiny), [[5, 6, 7]])
        assert (service.active_rows, service.lasting_fault) == (0, None)


def test_a_checkpoint_that_has_changed_is_a_lasting_fault(stream, server):
    model = stream(server.url)
    with Service(model) as service:
        for path in server.folder.glob("*.safetensors"):
            path.touch()
        _, error = reply_to(service, [5, 6], 2)
        assert "Open the model again" in str(error) == str(service.lasting_fault)


def test_closing_ends_the_active_rows_and_the_thread(stream, tiny):
    model, updates = stream(tiny), queue.SimpleQueue()
    with Service(model) as service:
        service.submit(service.generating, [row_for(service, [5], 2000, **LETTERS)], updates.put)
        assert updates.get().result is None
    while (result := updates.get().result) is None:
        pass
    assert isinstance(result, UnavailableError)
    assert "layerfeed-batch" not in [thread.name for thread in threading.enumerate()]
    assert isinstance(reply_to(service, [5], 1)[1], UnavailableError)
