"""The paged engine: what it computes, and that the numbers are those of each row alone."""

from functools import partial

import pytest
import torch

from layerfeed import LayerfeedError, generate_batch, score
from layerfeed.batch.engines.choice import open_engine
from layerfeed.batch.engines.oversize import TooLargeError
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.generating import Generating
from layerfeed.batch.generation import generate_within
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.runner import Runner
from layerfeed.common.errors import NonFiniteError
from tests.support.checkpoints import (
    IDS,
    edit_tensors,
    greedy,
    reference,
    weight_bytes,
    write_llama,
    write_tokenizer,
)
from tests.support.engine import (
    ENDLESS,
    KINDS_OF_ATTENTION,
    assert_greedy,
    branching,
    distinct_tokens,
    row,
    watch_calls,
    with_room,
)
from tests.support.prompts import random_prompts, write_long
from tests.support.threads import at_once

SCORED = {"logprobs": 0, **ENDLESS}


def run(model, rows, max_active=None, memory=None):
    with Runner(model, Generating(model, ENDLESS), rows, max_active, memory=memory) as runner:
        results = dict(pair for finished in runner for pair in finished)
    return [results[each] for each in rows]


def test_a_prefix_is_computed_and_stored_once(stream, tiny):
    model, prompts = stream(tiny), branching(32, shared=100, own=8)
    calls = watch_calls(model)
    engine = open_engine(MemoryEstimate.of(model), Generating(model, ENDLESS), 32)
    for ids in prompts:
        engine.add(row(ids, 1))
    results = [update.result for update in engine.step()]
    assert engine.is_idle
    assert_greedy(results, reference(tiny), prompts)
    distinct = distinct_tokens(prompts)
    assert engine._cache.store.capacity <= distinct + 32
    assert list(calls) == [0]
    assert distinct <= sum(calls[0]) < 1.1 * distinct


def test_prefixes_last_through_a_job_whose_cache_does_not_grow(stream, tiny):
    """Two rows run at a time, and three system prompts take turns."""
    model = stream(tiny, host_memory="auto")
    groups = [branching(20, shared=60, own=4, seed=seed) for seed in range(3)]
    prompts = [ids for n in range(0, 20, 2) for group in groups for ids in group[n : n + 2]]
    calls, rows = watch_calls(model), [row(ids, 1) for ids in prompts]
    engine = open_engine(MemoryEstimate.of(model), Generating(model, ENDLESS), 2)
    results, sizes = [], []
    for first in range(0, len(rows), 2):
        engine.add(rows[first])
        engine.add(rows[first + 1])
        results += [update.result for update in engine.step()]
        sizes.append(engine._cache.table.size)
    assert_greedy(results[::7], reference(tiny), prompts[::7])
    assert sum(map(sum, calls.values())) <= 3 * 60 + sum(len(ids) - 60 for ids in prompts)
    assert sizes[-1] < 1.1 * sizes[3]


def test_rows_decode_in_one_call_and_leave_when_they_end(stream, tiny):
    model, prompts = stream(tiny), random_prompts(40, 5, 30)
    calls, limits = watch_calls(model), [1 + n % 8 for n in range(40)]
    memory = with_room(model, tokens_at_once=100)
    results = run(model, [*map(row, prompts, limits)], memory=memory)
    assert_greedy(results, reference(tiny), prompts)
    assert len(calls.pop(0)) > 5
    assert list(calls.values()) == [[35], [30], [25], [20], [15], [10], [5]]
    assert model.feed.stats().tokens == sum(limits)


@pytest.mark.parametrize("host_memory", ["min", "600KB", "auto"])
@pytest.mark.parametrize("kind", KINDS_OF_ATTENTION)
def test_chunks_and_tiles_share_one_pass(stream, ram_path, monkeypatch, kind, host_memory):
    write_tokenizer(folder := write_llama(ram_path, **KINDS_OF_ATTENTION[kind]))
    model = stream(folder, host_memory=host_memory)
    prompts = [*branching(6, shared=40, own=20), *random_prompts(1, 150, 150)]
    calls = watch_calls(model)
    monkeypatch.setattr(Budget, "tile_entries", 200)
    memory = with_room(model, tokens_at_once=32)
    completions = generate_within(model, prompts, 3, SCORED, memory)
    assert_greedy(completions, reference(folder, experts_implementation="eager"), prompts)
    assert len(calls[0]) > 6
    assert model.feed.stats().passes == 3
    assert model.feed.stats().bytes_read < 3.6 * weight_bytes(folder)


def test_a_prompt_that_no_pass_holds_takes_several(stream, tmp_path, caplog):
    model, prompts = stream(write_long(tmp_path)), random_prompts(1, 700, 700)
    completions = generate_within(model, prompts, 2, SCORED, with_room(model, waiting=600_000))
    assert_greedy(completions, reference(tmp_path), prompts)
    assert model.feed.stats().passes > 3
    assert caplog.text.count("A prompt of 700 tokens does not fit at once") == 1


def test_rows_that_outgrow_the_cache_pause_and_go_on(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("layerfeed.batch.engines.paged.scheduler._EXPECTED_TOKENS", 2)
    model, prompts = stream(write_long(tmp_path), host_memory="auto"), random_prompts(6, 8, 8)
    calls, memory = watch_calls(model), with_room(model, waiting=80_000)
    assert 6 * 10 < Budget.of(memory).slots < 6 * 28
    completions = generate_within(model, prompts, 20, SCORED, memory)
    assert_greedy(completions, reference(tmp_path), prompts)
    assert calls[1] == [6]
    assert model.feed.stats().passes > 20


def test_the_same_prompt_is_computed_once(stream, tiny):
    model, (ids,) = stream(tiny), random_prompts(1, 50, 50)
    calls = watch_calls(model)
    prompts = [ids, ids, ids[:20], ids]
    assert_greedy(run(model, [row(each, 2) for each in prompts]), reference(tiny), prompts)
    assert sum(calls[0]) < 50 + 8


def test_a_row_of_nan_spoils_no_neighbour(stream, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][300] = torch.nan
        return tensors

    edit_tensors(write_long(tmp_path) / "model.safetensors", spoil)
    prompts = branching(6, shared=30, own=4)
    rows = [row(ids, 2) for ids in [[*prompts[0], 300, 5], *prompts, *prompts]]
    bad, *good = run(stream(tmp_path), rows, max_active=7)
    assert isinstance(bad, NonFiniteError)
    assert_greedy(good, reference(tmp_path), prompts * 2)


def test_a_row_that_raises_stops_no_neighbour(stream, tiny):
    def refuse(_, inputs):
        if (inputs[0] == 300).any():
            raise ValueError("not this one")

    model, prompts = stream(tiny), branching(8, shared=30, own=4)
    model.model.embed_tokens.register_forward_pre_hook(refuse)
    rows = [row(ids, 2) for ids in [[*prompts[0], 300], *prompts]]
    bad, *good = run(model, rows, memory=with_room(model, tokens_at_once=20))
    assert str(bad) == "not this one"
    assert_greedy(good, reference(tiny), prompts)
    assert model.feed.stats().passes <= 4


def test_a_users_own_call_shares_a_pass_with_the_engine(stream, tiny):
    model, loaded, prompts = stream(tiny), reference(tiny), branching(4, shared=30, own=4)
    engine = open_engine(with_room(model, tokens_at_once=10), Generating(model, ENDLESS), 4)
    for ids in prompts:
        engine.add(row(ids, 1))
    for order in (1, -1):
        calls = [engine.step, partial(greedy, model, IDS, 1)][::order]
        stepped, own = at_once(model, calls)[::order]
        assert_greedy([update.result for update in stepped.result()], loaded, prompts)
        assert torch.equal(own.result(), greedy(loaded, IDS, 1))
        for ids in prompts:
            engine.add(row(ids, 1))
    assert model.feed.stats().passes == 2


def test_a_store_that_fails_ends_the_batch_and_not_the_model(stream, copy):
    model, prompts = stream(copy), branching(4, shared=30, own=4)
    memory = with_room(model, tokens_at_once=10)
    failures = [OSError("the disk has gone")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    model.model.layers[2].register_forward_pre_hook(fail_once)
    with pytest.raises(OSError, match="has gone"):
        generate_within(model, prompts, 2, SCORED, memory)
    assert_greedy(generate_within(model, prompts, 2, SCORED, memory), reference(copy), prompts)


def test_rules_that_leave_no_token_are_an_error(stream, tiny):
    with pytest.raises(LayerfeedError, match="leave no token"):
        generate_batch(stream(tiny), [[5]], max_new_tokens=2, suppress_tokens=[*range(320)])


@pytest.mark.parametrize("prompt_length", [300, 195], ids=["in its prompt", "in its reply"])
def test_a_row_that_runs_out_of_memory_part_way_fails_alone(stream, tmp_path, prompt_length):
    def refuse_late_positions(_, args, inputs):
        torch.empty(1 << 55 if inputs["position_ids"].max() >= 200 else 1)

    model = stream(write_long(tmp_path), host_memory="auto")
    model.model.register_forward_pre_hook(refuse_late_positions, with_kwargs=True)
    long, short = run(model, [row([7] * prompt_length, 9), row([5, 6], 3)])
    assert isinstance(long, TooLargeError)
    assert_greedy([short], reference(tmp_path), [[5, 6]])


def test_short_replies_under_a_high_limit_make_room_for_more_rows(stream, tmp_path):
    model = stream(write_long(tmp_path), host_memory="auto")
    calls, memory = watch_calls(model), with_room(model, waiting=500_000)
    ends_at_once = {"sequence_bias": [[[2], 100.0]]}
    generate_within(model, [[n] for n in range(3, 53)], 1000, ends_at_once, memory)
    assert calls[0] == [2]
    assert calls[1][0] > 30


def test_bfloat16_calls_come_in_few_sizes(stream, tiny):
    model, prompts = stream(tiny, dtype="bfloat16", host_memory="auto"), branching(41, 10, 6)
    calls = watch_calls(model)
    results = run(model, [row(ids, 1 + n // 2) for n, ids in enumerate(prompts)])
    assert {size for (size,) in list(calls.values())[1:] if size > 16} == {24, 32, 40}
    assert calls[0][0] % 16 == 0
    wholes = [(ids, each.token_ids) for ids, each in zip(prompts, results, strict=True)]
    for result, scored in zip(results, score(stream(tiny), wholes), strict=True):
        assert result.logprobs == pytest.approx(scored.logprobs, abs=0.06)
