"""Drafts for models with recurrent layers, and drafts that have such layers."""

import pytest
import torch
import transformers

from layerfeed.models import compat
from layerfeed.models.speculation.chain_limit import RecordSize
from tests.models.speculation.test_speculator import ONE, assert_same
from tests.support.checkpoints import IDS, greedy, reference, write_confident
from tests.support.drafts import notices, slow_link, speculator_of
from tests.support.engine import GATED_DELTA

HYBRID = GATED_DELTA | {"num_hidden_layers": 2, "full_attention_interval": 2}
HYBRID_MIXTURE = HYBRID | {"kind": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}
HYBRID_MIXTURE |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
rolls_back = pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs 5.27")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_confident(tmp_path_factory.mktemp("hybrid"), **HYBRID)


@pytest.fixture(scope="module")
def hybrid_draft(tmp_path_factory):
    return write_confident(tmp_path_factory.mktemp("hybrid-draft"), 0.01, **HYBRID)


@pytest.fixture
def model(stream, hybrid, hybrid_draft):
    return stream(hybrid, draft=hybrid_draft, draft_policy=slow_link(50))


def watch_widths(model):
    widths = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    return widths


@rolls_back
@pytest.mark.parametrize("ids", [ONE, ONE[:, :1], ONE.repeat(1, 90)], ids=["usual", "one", "long"])
def test_wrong_guesses_are_taken_back(model, hybrid, caplog, ids):
    widths = watch_widths(model)
    assert_same(model, reference(hybrid), ids, 20)
    assert sum(widths) > ids.shape[1] + 20
    assert model.feed.stats().tokens_per_pass > 1.5
    assert not notices(caplog)


@rolls_back
def test_a_mixture(stream, ram_path):
    folder = write_confident(ram_path / "target", **HYBRID_MIXTURE)
    draft = write_confident(ram_path / "draft", 0.01, **HYBRID_MIXTURE)
    model = stream(folder, draft=draft, draft_policy=slow_link(50))
    assert_same(model, reference(folder), count=12)
    assert model.feed.stats().tokens_per_pass > 1.5


@rolls_back
def test_only_one_of_the_two_is_recurrent(stream, hybrid, target, caplog):
    for folder, draft in ((hybrid, target), (target, hybrid)):
        model = stream(folder, draft=draft, draft_policy=slow_link(0.1))
        widths = watch_widths(model)
        assert_same(model, reference(folder), count=6)
        assert max(widths[1:]) > 1
    assert not notices(caplog)


@rolls_back
def test_lookup(stream, hybrid):
    def recite(ids, scores):
        return scores.index_fill(1, torch.tensor([20 + ids.shape[1] % 10]), 1e4)

    model = stream(hybrid, draft="lookup", draft_policy=slow_link())
    ids = torch.tensor([[*range(20, 30), *range(20, 23), *[9] * 7]])
    assert_same(model, reference(hybrid), ids, 30, logits_processor=[recite])
    assert model.feed.stats().passes < 15


@rolls_back
def test_sampling_stopping_and_streaming(model, hybrid):
    texts = []
    for each in (model, reference(hybrid)):
        torch.manual_seed(1)
        streamer = transformers.TextIteratorStreamer(model.tokenizer)
        stop = [lambda ids, _: torch.tensor([ids.shape[1] == 29])]
        found = greedy(each, ONE, 40, do_sample=True, streamer=streamer, stopping_criteria=stop)
        texts.append((found.tolist(), "".join(streamer)))
    assert texts[0] == texts[1]
    assert model.feed.stats().passes < model.feed.stats().tokens == 17


@rolls_back
def test_a_cache_of_the_callers_stays_usable(model, hybrid):
    def interrupt(*_):
        raise KeyboardInterrupt

    loaded, cache = reference(hybrid), transformers.DynamicCache(config=model.config)
    caching = {compat.cache_argument(): cache}
    loaded(input_ids=ONE[:, :4], **caching)  # With autograd on.
    first = greedy(model, ONE, 9, **caching)
    longer = torch.cat([first, IDS[1:]], 1)
    with pytest.raises(KeyboardInterrupt):
        greedy(model, longer, 9, logits_processor=[interrupt], **caching)
    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):  # Between two layers.
        greedy(model, longer, 9, **caching)
    assert cache.get_seq_length() == first.shape[1] - 1

    second = greedy(model, longer, 9, **caching)
    assert model.feed.stats().tokens_per_pass > 1.2
    assert not cache.is_recording_past(0)
    assert torch.equal(greedy(loaded, second, 4, **caching), greedy(loaded, longer, 13))


@rolls_back
def test_memory_bounds_the_chain(stream, hybrid, caplog):
    loaded = reference(hybrid)
    for_a_guess = 2 * sum(RecordSize.of(loaded))  # The draft records too.
    for guesses in (2, 0):
        policy = slow_link(spare_bytes=4 * guesses * for_a_guess)
        model = stream(hybrid, draft=hybrid, draft_policy=policy)
        widths = watch_widths(model)
        assert_same(model, loaded, count=8)
        assert widths[0] == ONE.shape[1]  # Recording the prompt would take the room.
        assert max(widths[1:]) == 1 + guesses
        assert ["no memory" in notice for notice in notices(caplog)] == [True] * (not guesses)


def test_exact_or_an_older_transformers_decodes_plainly(stream, hybrid, caplog):
    is_new = compat.continues_recurrence()
    model = stream(hybrid, draft="lookup", exact=is_new)
    assert torch.equal(greedy(model, ONE), greedy(reference(hybrid), ONE))
    (notice,) = notices(caplog)
    assert ("exact=True" if is_new else "upgrade") in notice
    assert speculator_of(model).why_no_grower(model) in notice


@pytest.mark.parametrize("kind", ["attention", pytest.param("recurrent", marks=rolls_back)])
def test_a_grower_serves_later_sequences(stream, target, hybrid, kind):
    """The model is its own draft, so the likeliest branch must be its greedy text."""
    folder = target if kind == "attention" else hybrid
    model = stream(folder, draft=folder, draft_policy=slow_link())
    speculator, loaded = speculator_of(model), reference(folder)
    grower, widths = speculator.grower(model, sampling=False), watch_widths(speculator.draft)

    def guess(ids, restart=True):
        """Returns the first two nodes, and how many tokens the draft took in to begin."""
        widths.clear()
        if restart:
            grower.restart(ids)
        path = grower.grow(ids, 2, 0)[:1]
        for token in greedy(loaded, torch.tensor([ids]), 2, min_new_tokens=0)[0, -2:].tolist():
            assert next(iter(path[-1].children)) == token
            path.append(path[-1].children[token])
        return path[:2], widths[0]

    def accept(ids, path):
        grower.learn(path, [path[1].token, 9], is_last=False)
        return [*ids, path[1].token, 9]

    def fail(*_):
        raise MemoryError

    ids = ONE[0].tolist()
    ids = [*accept(ids, guess(ids)[0]), 30, 31]
    path, width = guess(ids, restart=False)
    assert width == 3
    ids = [*accept(ids, path), 32]
    assert guess(ids)[1] == 2
    assert guess([*ids, 33, 34])[1] <= 3  # The last pass failed before `learn`.
    other = [*ids[:6], 40, 41]
    assert guess(other)[1] == (2 if kind == "attention" else 8)

    other += [42, 43, 44]
    grower.restart(other)
    hook = speculator.draft.model.layers[1].register_forward_pre_hook(fail)
    with hook, pytest.raises(MemoryError):
        grower.grow(other, 2, 0)
    guess(other)


def test_lookup_forgets_an_earlier_sequence(stream, target):
    model = stream(target, draft="lookup", draft_policy=slow_link())
    grower = speculator_of(model).grower(model, sampling=False)
    for ids in ([5, 6, 7, 5], [5, 8, 5]):
        grower.restart(ids)
        assert list(grower.grow(ids, 1, 0)[0].children) == [ids[1]]
