"""Caches and waiting activations that the device has no room for go through pinned memory."""

from types import SimpleNamespace

import pytest
import torch

from layerfeed import generate_batch
from layerfeed.batch.engines.choice import open_engine
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.generating import Generating
from layerfeed.batch.generation import generate_within
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import greedy, reference
from tests.support.engine import (
    ENDLESS,
    KINDS_OF_ATTENTION,
    assert_greedy,
    branching,
    row,
    with_room,
)
from tests.support.prompts import random_prompts, write_long

pytestmark = pytest.mark.filterwarnings("ignore")
SCORED = {"logprobs": 0, **ENDLESS}
DEEP = {"num_hidden_layers": 16, "num_key_value_heads": 4, "intermediate_size": 64}


def test_a_cache_larger_than_the_device(on_gpu, ram_path, simulator, caplog):
    model = on_gpu(write_long(ram_path, **DEEP))
    prompts = random_prompts(16, 60, 70)
    slot = Budget.of(MemoryEstimate.of(model)).slot
    cache = sum(map(len, prompts)) * slot
    simulator.leave_free(0.9 * cache)
    engine = open_engine(MemoryEstimate.of(model), Generating(model, ENDLESS), 16)
    for ids in prompts:
        engine.add(row(ids, 12))
    while len(engine.step()) < 16:  # Until all have been prefilled.
        assert not engine.is_idle
    state = simulator.state
    before = (
        state.pinned_bytes_sent,
        state.pageable_bytes_sent,
        state.bytes_received,
        state.registered,
    )
    assert len(engine.step()) == 16
    assert state.pinned_bytes_sent - before[0] > 0.7 * cache
    assert state.pageable_bytes_sent - before[1] < 0.02 * cache
    assert state.bytes_received - before[2] < 16 * slot + 1000  # The new tokens alone.
    results = {}
    while not engine.is_idle:
        results |= {tuple(each.ids): result for each, _, result in engine.step()}
    assert_greedy([results[tuple(ids)] for ids in prompts], reference(ram_path), prompts, 1e-3)
    engine.close()
    assert before[3] - state.registered > 0.7 * cache
    assert "ran out of memory" not in caplog.text


@pytest.mark.parametrize("kind", ["full", "mixed and capped", "experts"])
def test_layers_move_to_the_host_as_the_cache_grows(on_gpu, ram_path, kind):
    """Rows arrive one by one, and their calls wait inside the blocks."""
    model = on_gpu(
        write_long(ram_path, **KINDS_OF_ATTENTION[kind] | DEEP | {"num_hidden_layers": 8})
    )
    prompts = branching(7, shared=20, own=60)
    memory = with_room(model, waiting=900_000, tokens_at_once=24)
    engine = open_engine(memory, Generating(model, ENDLESS), 8)
    rows, results, offloads = [row(ids, 4) for ids in prompts], {}, []
    waiting = list(rows)
    while waiting or not engine.is_idle:
        if waiting:
            engine.add(waiting.pop(0))
        results |= {each: result for each, _, result in engine.step()}
        offloads.append(engine._cache.store.offloads)
    engine.close()
    assert (offloads[0], offloads[-1]) == (False, True)
    assert_greedy([results[each] for each in rows], reference(ram_path), prompts, 1e-3)


def test_the_hosts_free_memory_is_the_budget(on_gpu, ram_path, simulator, monkeypatch):
    model, prompts = on_gpu(write_long(ram_path, **DEEP)), random_prompts(12, 60, 70)
    model(torch.tensor([[5]], device="cuda"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4_000_000))
    before, pinned = simulator.state.registered, []
    model.model.norm.register_forward_hook(lambda *_: pinned.append(simulator.state.registered))
    completions = generate_within(model, prompts, 1, SCORED, with_room(model, waiting=2_000_000))
    assert_greedy(completions, reference(ram_path), prompts, 1e-3)
    assert 1_000_000 < max(pinned) - before < 0.6 * 4_000_000


def test_a_model_that_the_device_holds_keeps_its_cache_there(on_gpu, ram_path, simulator):
    """Its passes cost no transfer, so fewer rows at a time are faster."""
    model = on_gpu(write_long(ram_path, **DEEP), device_memory="auto", host_memory="auto")
    prompts, before = random_prompts(8, 60, 70), simulator.state.bytes_received
    completions = generate_within(model, prompts, 1, SCORED, with_room(model, waiting=3_000_000))
    assert_greedy(completions, reference(ram_path), prompts, 1e-3)
    assert simulator.state.bytes_received - before < 10_000


def test_hidden_states_wait_on_the_host(on_gpu, ram_path, simulator, caplog):
    wide = {"hidden_size": 1024, "head_dim": 8, "num_key_value_heads": 1, "intermediate_size": 8}
    model = on_gpu(
        write_long(ram_path, **wide, num_hidden_layers=28), device_memory="6MB", host_memory="auto"
    )
    assert runtime_of(model).pipeline.lends_whole_blocks
    prompts = random_prompts(12, 60, 70)
    hidden = sum(map(len, prompts)) * 1024 * 4
    generate_batch(model, prompts[:1], max_new_tokens=1)
    simulator.leave_free(2 * hidden)  # Each call holds two such states, and more while it works.
    completions = generate_batch(model, prompts, max_new_tokens=1, **SCORED)
    assert_greedy(completions[::6], reference(ram_path), prompts[::6], 1e-3)
    assert model.feed.stats().passes == 2
    assert simulator.state.bytes_received > 2 * hidden
    assert simulator.state.pageable_bytes_sent < 2 * hidden
    assert "ran out of memory" not in caplog.text


@pytest.mark.parametrize("kind", ["full", "sinks and experts"])
def test_waiting_chunks_hold_no_copies_of_keys(on_gpu, ram_path, simulator, kind):
    """Each waits for the output projection. Together they would hold 15 copies of a layer."""
    fields = KINDS_OF_ATTENTION[kind] | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    model = on_gpu(write_long(ram_path, **fields | {"layer_types": ["full_attention"]}))
    (ids,), held = random_prompts(1, 960, 960), []
    attention = model.model.layers[0].self_attn
    attention.o_proj.register_forward_hook(lambda *_: held.append(simulator.state.allocated))
    before, layer = simulator.state.allocated, 960 * 2 * 64 * 4
    generate_within(model, [ids], 1, {}, with_room(model, tokens_at_once=32))
    greedy(model, torch.tensor([ids]), 1, prefill_chunk_size=32)
    assert len(held) == 2 * 30
    assert max(held) - before < 14 * layer
