"""A row that runs alone uses the draft, and gets the tokens that it would get without."""

import random

import pytest
import torch

from layerfeed import generate_batch
from layerfeed.serving.service import Service
from tests.serving.test_service import GREEDY, needs_recurrence, table_of
from tests.support.checkpoints import reference, write_confident
from tests.support.drafts import forced_trees, notices, slow_link
from tests.support.engine import GATED_DELTA, KINDS_OF_ATTENTION, assert_greedy, watch_calls
from tests.support.service import reply_to, results_of, row_for

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPT = list(range(10, 22))
KINDS = [
    *(pytest.param(fields, id=name) for name, fields in KINDS_OF_ATTENTION.items()),
    pytest.param(GATED_DELTA, marks=needs_recurrence, id="recurrent"),
]


@pytest.mark.parametrize("fields", KINDS)
def test_a_conversation_takes_fewer_passes_and_keeps_its_cache(stream, ram_path, fields, caplog):
    folder = write_confident(ram_path / "target", **fields, eos_token_id=None)
    draft = write_confident(ram_path / "draft", 0.01, **fields)
    model = stream(folder, host_memory="auto", draft=draft, draft_policy=slow_link())
    ids, tokens = [10], 0  # Shorter than a convolution's kernel.
    with Service(model) as service:
        for turn in range(3):
            row, completion = reply_to(service, ids, 12 if turn else 36, **GREEDY)
            assert_greedy([completion], reference(folder), [ids], tolerance=2e-3)
            assert row.reused_tokens == (len(ids) - 36 if turn else 0)
            ids = ids + completion.token_ids + [20 + turn] * 35
            tokens += len(completion.token_ids)
    assert model.feed.stats().tokens == tokens > 2 * model.feed.stats().passes
    assert notices(caplog) == []


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 3, "logprobs": 2, "frequency_penalty": 0.5},
        {"temperature": 0, "regex": "[a-z]{6}-forced-[a-z]{9}", "logprobs": None},
        {"temperature": 0, "regex": "[a-z]{6}-forced-[a-z]{9}", "echo": True},
        {"temperature": 0, "stop": ["a", "e", "1", "word"]},
    ],
)
def test_every_option_gives_what_it_gives_in_a_batch(stream, target, draft, options):
    model = stream(target, host_memory="auto", draft=draft, draft_policy=slow_link())
    calls = watch_calls(model)
    with Service(model) as service:
        row, found = reply_to(service, PROMPT, 24, **options)
    assert sum(map(sum, calls.values())) == row.computed_tokens > row.length
    (expected,) = generate_batch(model, [PROMPT], max_new_tokens=24, **{"logprobs": 0} | options)
    assert (found.text, found.token_ids) == (expected.text, expected.token_ids)
    assert (found.logprobs or [])[1:] == pytest.approx((expected.logprobs or [])[1:], abs=2e-3)


def test_rows_that_run_together_take_no_guesses_until_one_is_left(stream, target, draft):
    model = stream(target, host_memory="auto", draft=draft, draft_policy=slow_link())
    calls = watch_calls(model)
    prompts = [PROMPT, PROMPT[::-1]]
    with Service(model) as service:
        rows = [
            row_for(service, prompts[0], 4, **GREEDY),
            row_for(service, prompts[1], 24, **GREEDY),
        ]
        assert_greedy(results_of(service, rows), reference(target), prompts, tolerance=2e-3)
    assert [calls[number] for number in range(4)] == [[24], [2], [2], [2]]
    assert len(calls) < 4 + 10


@pytest.mark.parametrize("draft_name", ["model", "lookup"])
def test_wrong_guesses_never_spoil_a_cache_that_is_full(stream, target, draft, draft_name):
    """Requests repeat parts of earlier ones, so guesses meet slots that are in the cache."""
    guessing = {"draft": draft, "draft_policy": forced_trees()}
    if draft_name == "lookup":
        guessing = {"draft": "lookup", "draft_policy": slow_link()}
    model, loaded = stream(target, host_memory="auto", **guessing), reference(target)
    chance, texts, reused, guessed = random.Random(0), [PROMPT * 2], 0, 0
    with Service(model, prefix_cache=100_000) as service:
        for _ in range(25):
            text = chance.choice(texts[-4:])
            ids = text[: chance.randint(13, min(40, len(text)))]
            ids += chance.choices(PROMPT, k=chance.choice([0, 0, 9]))
            row, completion = reply_to(service, ids, 6, **GREEDY)
            assert_greedy([completion], loaded, [ids], tolerance=2e-3)
            texts.append(ids + completion.token_ids)
            reused += row.reused_tokens
            guessed += row.computed_tokens + row.reused_tokens - (row.length - 1)
        table = table_of(service)
        assert (table.held, table.unfilled) == (0, 0)
        assert table.size < 200
    assert reused > 200
    assert guessed > 0


def test_no_guess_goes_beyond_the_context(stream, ram_path, target):
    folder = write_confident(ram_path, max_position_embeddings=16)
    model = stream(folder, host_memory="auto", draft=target, draft_policy=forced_trees())
    positions = []
    model.model.register_forward_pre_hook(
        lambda _, __, inputs: positions.append(int(inputs["position_ids"].max())), with_kwargs=True
    )
    with Service(model) as service:
        reply_to(service, PROMPT, 8, **GREEDY)
    assert positions == [15, 16, 17, 18]


@needs_recurrence
def test_exact_takes_no_guesses_on_recurrent_layers(stream, ram_path, caplog):
    folder = write_confident(ram_path, **GATED_DELTA)
    model = stream(folder, host_memory="auto", exact=True, draft=folder, draft_policy=slow_link())
    with Service(model) as service:
        reply_to(service, PROMPT, 4, **GREEDY)
    assert model.feed.stats().passes == 4
    assert "exact=True" in notices(caplog)[0]


def test_a_row_goes_on_without_guesses_when_they_run_out_of_memory(stream, target, draft, caplog):
    model = stream(target, host_memory="auto", draft=draft, draft_policy=slow_link())

    def hold_few(_, inputs):
        if inputs[0].shape[:2].numel() > len(PROMPT):
            raise torch.OutOfMemoryError("out of memory")

    model.model.layers[1].register_forward_pre_hook(hold_few)
    with Service(model) as service:
        _, completion = reply_to(service, PROMPT, 8, **GREEDY)
    assert_greedy([completion], reference(target), [PROMPT], tolerance=2e-3)
    assert notices(caplog) == ["Decoding without the draft: memory ran out."]
