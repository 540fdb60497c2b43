"""Concurrent calls share each read, and each gets what it would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from layerfeed import LayerfeedError
from layerfeed.pipeline import scheduler
from tests.support.checkpoints import IDS, greedy, reference, weight_bytes, write_llama
from tests.support.threads import at_once

PROMPTS = [torch.arange(10 * n, 10 * n + n + 2)[None] for n in range(1, 9)]


@pytest.mark.parametrize("budget", ["min", "450kB", "auto"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_eight_calls_take_the_passes_of_one(stream, tmp_path, budget, kind):
    folder = write_llama(tmp_path, kind=kind)
    model = stream(folder, host_memory=budget, exact=True)
    loaded = reference(folder, experts_implementation="eager")
    futures = at_once(model, [partial(greedy, model, ids, 5) for ids in PROMPTS])
    for future, ids in zip(futures, PROMPTS, strict=True):
        assert torch.equal(future.result(), greedy(loaded, ids, 5))
    stats = model.feed.stats()
    assert stats.passes == 5
    assert stats.bytes_read < 5.3 * weight_bytes(folder)


def test_forward_calls_share_with_generate(stream, tiny):
    model, loaded = stream(tiny, exact=True), reference(tiny)
    calls = [partial(model, input_ids=ids) for ids in PROMPTS]
    *forwards, generated = at_once(model, [*calls, partial(greedy, model, IDS, 2)])
    with torch.no_grad():
        for future, ids in zip(forwards, PROMPTS, strict=True):
            assert torch.equal(future.result().logits, loaded(input_ids=ids).logits)
    assert torch.equal(generated.result(), greedy(loaded, IDS, 2))
    assert model.feed.stats().passes == 2


def test_inference_mode_in_one_call_does_not_reach_the_others(stream, tiny):
    model, expected = stream(tiny, host_memory="600kB"), greedy(reference(tiny))
    calls = [torch.inference_mode()(partial(greedy, model)), partial(greedy, model)]
    assert all(torch.equal(future.result(), expected) for future in at_once(model, calls))
    assert torch.equal(greedy(model), expected)


def test_threads_that_come_and_go(stream, tiny):
    model, loaded = stream(tiny, exact=True), reference(tiny)
    jobs = [(ids, count) for count in (1, 6, 3) for ids in PROMPTS]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: greedy(model, *job), jobs))
    assert [r.tolist() for r in results] == [greedy(loaded, *job).tolist() for job in jobs]
    assert model.feed.stats().passes < sum(count for _, count in jobs) / 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["inside a block", "between passes"])
def test_a_call_that_fails_leaves_the_others_alone(stream, tiny, error, where):
    model, loaded = stream(tiny, exact=True), reference(tiny)

    def fail_on_two_rows(_, values):
        if len(values[0] if isinstance(values, tuple) else values) == 2:
            raise error
        return values

    if where == "inside a block":
        model.model.layers[2].mlp.down_proj.register_forward_pre_hook(fail_on_two_rows)
    options = {"logits_processor": [fail_on_two_rows]}
    prompts = [*PROMPTS[:2], IDS, *PROMPTS[2:4]]
    futures = at_once(model, [partial(greedy, model, ids, **options) for ids in prompts])
    assert isinstance(futures.pop(2).exception(), error)
    for future, ids in zip(futures, PROMPTS, strict=False):
        assert torch.equal(future.result(), greedy(loaded, ids))
    assert model.feed.stats().passes == 4


def test_a_token_out_of_range_fails_its_own_call(stream, tiny):
    model = stream(tiny)
    bad, good = at_once(model, [partial(greedy, model, ids) for ids in (IDS + 1000, IDS)])
    assert isinstance(bad.exception(), IndexError)
    assert torch.equal(good.result(), greedy(reference(tiny)))


def test_a_call_that_blocks_between_passes_holds_nobody_up(stream, tiny):
    model, loaded, other_is_done = stream(tiny, exact=True), reference(tiny), threading.Event()

    def wait_for_the_other(_, scores):
        assert other_is_done.wait(60)
        return scores

    def the_other():
        try:
            return greedy(model, PROMPTS[1])
        finally:
            other_is_done.set()

    blocking = partial(greedy, model, PROMPTS[0], logits_processor=[wait_for_the_other])
    for future, ids in zip(at_once(model, [blocking, the_other]), PROMPTS, strict=False):
        assert torch.equal(future.result(), greedy(loaded, ids))


def callbacks_that_call(wait):
    """Each kind of callback that `generate` takes, as its arguments."""

    def process(_, scores):
        wait()
        return scores

    def never_stop(ids, _):
        wait()
        return torch.zeros(len(ids), dtype=torch.bool)

    def allow_some(*_):
        wait()
        return list(range(100))

    return {
        "streamer": SimpleNamespace(put=lambda _: wait(), end=wait),
        "logits_processor": [process],
        "stopping_criteria": [never_stop],
        "prefix_allowed_tokens_fn": allow_some,
    }


@pytest.mark.parametrize("name", list(callbacks_that_call(None)))
def test_slow_callbacks_run_together_and_still_share_passes(stream, tiny, monkeypatch, name):
    monkeypatch.setattr(scheduler, "_PATIENCE_SECONDS", 600)
    model, loaded = stream(tiny, host_memory="min", exact=True), reference(tiny)
    all_are_in_it = threading.Barrier(len(PROMPTS), timeout=60)
    slow = {name: callbacks_that_call(all_are_in_it.wait)[name]}
    calls = [partial(greedy, model, ids, 3, **slow) for ids in PROMPTS]
    quick, *futures = at_once(model, [partial(greedy, model, IDS, 3), *calls])
    assert torch.equal(quick.result(), greedy(loaded, IDS, 3))
    instant = {name: callbacks_that_call(lambda: None)[name]}
    for future, ids in zip(futures, PROMPTS, strict=True):
        assert torch.equal(future.result(), greedy(loaded, ids, 3, **instant))
    assert model.feed.stats().passes == 3


def test_a_streamer_that_blocks_on_the_prompt_holds_nobody_up(stream, tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "_PATIENCE_SECONDS", 0.01)
    model, loaded, other_is_done = stream(tiny, exact=True), reference(tiny), threading.Event()

    def wait_for_the_other(*_):
        assert other_is_done.wait(60)

    def the_other():
        try:
            return greedy(model, PROMPTS[1])
        finally:
            other_is_done.set()

    streamer = SimpleNamespace(put=wait_for_the_other, end=wait_for_the_other)
    blocking = partial(greedy, model, PROMPTS[0], streamer=streamer)
    for future, ids in zip(at_once(model, [blocking, the_other]), PROMPTS, strict=False):
        assert torch.equal(future.result(), greedy(loaded, ids))


def test_closing_ends_every_call(stream, tiny):
    model = stream(tiny)
    model.model.layers[2].register_forward_hook(lambda *_: model.feed.close())
    for future in at_once(model, [partial(greedy, model, ids) for ids in PROMPTS]):
        assert isinstance(future.exception(), LayerfeedError)


def test_each_call_has_its_own_dynamic_rotary_table(stream, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    folder = write_llama(tmp_path, rope_parameters=rope, max_position_embeddings=8)
    model, prompts = stream(folder, exact=True), [torch.arange(5, n)[None] for n in (90, 20, 8, 50)]
    options = {"output_logits": True, "return_dict_in_generate": True}
    futures = at_once(model, [partial(greedy, model, ids, **options) for ids in prompts])
    for future, ids in zip(futures, prompts, strict=True):
        alone = greedy(reference(folder), ids, **options)
        assert torch.equal(torch.cat(future.result().logits), torch.cat(alone.logits))


@torch.no_grad()
def test_loops_of_forward_calls_keep_their_own_recurrent_state(stream, tmp_path):
    fields = {"lru_width": 64, "attention_window_size": 16, "head_dim": 16}
    folder = write_llama(tmp_path, kind="recurrent_gemma", **fields)

    def steps(model, ids):
        from transformers import DynamicCache

        cache = DynamicCache(config=model.config)
        for start, stop in ((0, 3), (3, 4), (4, 5)):
            positions = torch.arange(start, stop)[None]
            yield model(ids[:, start:stop], position_ids=positions, past_key_values=cache).logits

    model = stream(folder, exact=True)
    futures = at_once(model, [partial(list, steps(model, ids)) for ids in PROMPTS[3:7]])
    for future, ids in zip(futures, PROMPTS[3:7], strict=True):
        assert all(map(torch.equal, future.result(), steps(reference(folder), ids)))


def test_logits_that_cannot_fit_are_refused_before_any_reading(stream, tmp_path, monkeypatch):
    model = stream(write_llama(tmp_path, vocab_size=50_000))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**8}))
    ids = torch.ones(8, 128, dtype=torch.long)
    with pytest.raises(LayerfeedError, match=r"205 MB.*layerfeed.score.*logits_to_keep"):
        model(ids)
    assert model.feed.stats().bytes_read == 0
    assert model(ids, logits_to_keep=1).logits.shape == (8, 1, 50_000)
