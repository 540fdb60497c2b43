"""Choosing tokens for all rows at once, against transformers' processors for one row."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from layerfeed import generate_batch
from layerfeed.batch.decoding.sampler import choose_tokens
from layerfeed.batch.options.sampling import Sampling
from tests.batch.test_generation import LISTS, alone
from tests.support.checkpoints import edit_json, reference
from tests.support.engine import ENDLESS

LOGITS = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
FILTERS = {
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def reply(seed, **options):
    """All that the sampler looks at in a new reply."""
    sampling = Sampling.parse({"seed": seed, "do_sample": True} | options)
    blank = {"rules": [], "constraint": None, "repetition_penalty": 1, "is_scored": False}
    return SimpleNamespace(sampling=sampling, new=[], **blank)


def draw(logits, replies):
    return [token for token, _ in choose_tokens(logits, replies, torch.float32, 256)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"temperature": 2.0, "top_k": 12},
        {"top_p": 0.6},
        {"temperature": 3.0, "top_p": 0.8},  # Beyond the usual nucleus.
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_distribution_is_transformers(options):
    count, scores = 4000, LOGITS / options.get("temperature", 1)
    for name, kind in FILTERS.items():
        scores = kind(options[name])(None, scores) if name in options else scores
    expected, order = (count * scores[0].softmax(0)).sort(descending=True)
    counts = Counter(draw(LOGITS.expand(count, -1), [reply(n, **options) for n in range(count)]))
    seen = torch.tensor([counts[token] for token in order.tolist()], dtype=torch.float32)
    assert not seen[expected == 0].any()
    assert seen[expected > 15].all()
    # Kolmogorov and Smirnov's test, at p = 0.001.
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 1.95 * count**0.5


def test_a_draw_depends_neither_on_neighbours_nor_on_rounding():
    settings = [{"top_p": 0.9}, {"top_k": 5}, {"temperature": 0}, {"temperature": 4.0}] * 50
    replies = [reply(n, **each) for n, each in enumerate(settings)]
    together = draw(LOGITS.expand(200, -1), replies)
    assert together == [draw(LOGITS, [each])[0] for each in replies]
    assert together == draw((LOGITS * (1 + 1e-5)).expand(200, -1), replies)
    assert len(set(together)) > 40


@torch.no_grad()
def test_penalties_and_biases(stream, tiny):
    loaded, bias = reference(tiny), {7: 0.4, 200: -1.0}
    options = {"presence_penalty": -0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    found = generate_batch(
        stream(tiny), LISTS[:4], max_new_tokens=10, logit_bias=bias, **options, **ENDLESS
    )
    for completion, ids in zip(found, LISTS, strict=False):
        new = []
        for _ in range(10):
            history = torch.tensor([ids + new])
            scores = loaded(history).logits[:, -1]
            scores = transformers.RepetitionPenaltyLogitsProcessor(1.1)(history, scores)[0]
            for token, count in Counter(new).items():
                scores[token] -= -0.3 + 0.2 * count
            for token, amount in bias.items():
                scores[token] += amount
            new.append(int(scores.argmax()))
        assert completion.token_ids == new


def test_a_checkpoints_rules_hold_for_each_row_as_if_alone(stream, copy):
    rules = {
        "no_repeat_ngram_size": 1,
        "forced_eos_token_id": 2,
        "begin_suppress_tokens": [*range(200)],
    }
    edit_json(copy / "generation_config.json", repetition_penalty=0.8, **rules)
    found = generate_batch(stream(copy), LISTS[:5], max_new_tokens=5)
    assert [each.token_ids for each in found] == [
        alone(reference(copy), ids, 5) for ids in LISTS[:5]
    ]
    assert {each.token_ids[-1] for each in found} == {2}
