"""`score` with pairs and `top_k`."""

import pytest
import torch

from layerfeed import LayerfeedError, score
from layerfeed.batch.scoring import score_within
from tests.support.checkpoints import reference
from tests.support.engine import watch_calls, with_room
from tests.support.prompts import random_prompts

CONTEXTS, ENDINGS = random_prompts(2, 40, 50), random_prompts(5, 1, 6)[2:]


@torch.no_grad()
def assert_right(result, loaded, ids, count, top_k=0):
    """The last `count` of these tokens were scored."""
    logprobs = loaded(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1)
    assert result.token_ids == ids
    expected = logprobs.gather(1, torch.tensor(ids[-count:])[:, None])[:, 0]
    assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    if not top_k:
        assert result.top_ids is result.top_logprobs is None
        return
    best = logprobs.topk(top_k)
    assert result.top_ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(result.top_logprobs), best.values, rtol=0, atol=1e-4)


@pytest.mark.parametrize("least_cap", [None, 6000], ids=["whole head", "sliced head"])
def test_choices_share_their_context(stream, tiny, least_cap):
    model, loaded = stream(tiny, least_cap=least_cap), reference(tiny)
    pairs = [(context, ending) for ending in ENDINGS for context in CONTEXTS]
    calls = watch_calls(model)
    results = score_within(model, pairs, with_room(model, tokens_at_once=30), top_k=30)
    for result, (context, ending) in zip(results, pairs, strict=True):
        assert_right(result, loaded, context + ending, len(ending), 30)
    assert list(calls) == [0]
    assert sum(calls[0]) < 1.4 * sum(map(len, CONTEXTS))


def test_pairs_beside_texts_without_a_cache(stream, tiny):
    model, loaded = stream(tiny, least_cap=6000), reference(tiny)
    pair, text, two_ids = score(model, [(CONTEXTS[0], [9, 8]), CONTEXTS[1], (5, 6)], top_k=3)
    assert_right(pair, loaded, [*CONTEXTS[0], 9, 8], 2, 3)
    assert_right(text, loaded, CONTEXTS[1], len(CONTEXTS[1]) - 1, 3)
    assert_right(two_ids, loaded, [5, 6], 1, 3)
    assert len(score(model, [[5, 6]], top_k=999)[0].top_ids[0]) == 320


def test_pairs_of_text_and_of_messages(stream, tiny):
    model, loaded = stream(tiny), reference(tiny)
    question, answer = [{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Yo"}]

    def ids(text):
        return model.tokenizer(text)["input_ids"]

    texts = [("The sky", " is blue"), ("", "Sky"), (question, "Yo"), (question, answer)]
    plain, no_context, chat, messages = score(model, texts)
    assert_right(plain, loaded, ids("The sky is blue"), 8)
    assert_right(no_context, loaded, [1, *ids("Sky")], 3)
    assert_right(chat, loaded, ids("[user]Hi[bot]Yo"), 2)
    assert_right(messages, loaded, ids("[user]Hi[assistant]Yo[bot]"), len("assistant]Yo[bot]"))


@pytest.mark.parametrize(
    ("texts", "top_k", "message"),
    [
        (["fine", ("a", "")], 0, r"texts\[1\]: The continuation is empty"),
        ([("a", None)], 0, "Give a string"),
        ([("a", [{"role": "assistant", "content": "b"}])], 0, "only messages"),
        (["fine"], -1, "top_k is -1"),
    ],
)
def test_bad_arguments(stream, tiny, texts, top_k, message):
    model = stream(tiny)
    with pytest.raises(LayerfeedError, match=message):
        score(model, texts, top_k=top_k)
    assert model.feed.stats().bytes_read == 0
