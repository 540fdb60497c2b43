"""Models with recurrent layers share prefixes and decode together too."""

import pytest

from layerfeed import generate_batch, score
from layerfeed.batch.generation import generate_within
from layerfeed.models import compat
from tests.batch.test_scoring import assert_right
from tests.support.checkpoints import reference, write_llama, write_tokenizer
from tests.support.engine import (
    ENDLESS,
    GATED_DELTA,
    assert_greedy,
    branching,
    watch_calls,
    with_room,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs transformers 5.27"),
]
SCORED = {"logprobs": 0, **ENDLESS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tokenizer(path := write_llama(tmp_path_factory.mktemp("hybrid"), **GATED_DELTA))
    return path


def test_a_prefix_takes_one_more_pass_and_then_all_rows_decode_together(stream, folder):
    model, prompts = stream(folder, host_memory="auto"), branching(8, shared=50, own=3)
    calls = watch_calls(model)
    completions = generate_within(model, prompts, 3, SCORED, with_room(model, tokens_at_once=100))
    assert_greedy(completions, reference(folder), prompts)
    assert calls[0] == [50]
    assert sum(calls[1]) == sum(len(ids) - 50 for ids in prompts)
    assert [calls[2], calls[3]] == [[8], [8]]


def test_a_short_prefix_is_not_worth_a_pass(stream, folder):
    model, prompts = stream(folder, host_memory="auto"), branching(3, shared=40, own=1)
    pairs = [(ids, [7, 8]) for ids in prompts]
    for result, ids in zip(score(model, pairs), prompts, strict=True):
        assert_right(result, reference(folder), [*ids, 7, 8], 2)
    assert model.feed.stats().passes == 1


def test_forced_tokens_go_on_from_the_state(stream, folder):
    model, prompts = stream(folder, host_memory="auto"), branching(2, shared=6, own=4)
    found = generate_batch(model, prompts, max_new_tokens=20, regex="[ab]-forced-[cd]", logprobs=0)
    assert model.feed.stats().passes == 3
    for completion, ids in zip(found, prompts, strict=True):
        new = completion.token_ids
        (expected,) = score(model, [ids + new])
        assert len(new) == 11
        assert completion.logprobs == pytest.approx(expected.logprobs[-11:], abs=1e-4)
