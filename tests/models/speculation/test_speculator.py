"""A draft saves passes, and changes nothing else."""

import itertools
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch, plan
from layerfeed.cli.main import main
from layerfeed.models.speculation.policy import DraftPolicy
from tests.support.checkpoints import (
    IDS,
    greedy,
    reference,
    write_confident,
    write_llama,
)
from tests.support.drafts import LinearCosts, notices, slow_link, speculator_of
from tests.support.file_server import FileServer
from tests.support.threads import at_once

ONE = IDS[:1]
DETAILS = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}


@pytest.fixture
def drafted(stream):
    """Opens a model with a draft, at fixed costs: measured ones would differ from run to run."""

    def open_with(folder, draft, trees=True, per_token=5, **options):
        policy = slow_link(per_token, trees=trees)
        return stream(folder, draft=draft, draft_policy=policy, **options)

    return open_with


def assert_same(model, loaded, ids=ONE, count=40, **options):
    found, expected = (greedy(each, ids, count, **DETAILS, **options) for each in (model, loaded))
    assert torch.equal(found.sequences, expected.sequences)
    for name in ("logits", "scores"):
        torch.testing.assert_close(
            torch.cat(found[name]), torch.cat(expected[name]), atol=2e-3, rtol=0
        )
    return found


def watch_masks(model):
    masks = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs.get("attention_mask")), with_kwargs=True
    )
    return masks


def test_a_tree_beats_a_chain_and_both_keep_the_text(drafted, target, draft, s3, caplog):
    rates = []
    for trees in (True, False):
        model = drafted(target, s3.upload(draft), trees)
        assert_same(model, reference(target), count=60, repetition_penalty=1.3)
        stats = model.feed.stats()
        assert stats.tokens == 60
        rates.append(stats.tokens_per_pass)
    assert rates[0] > rates[1] > 1.5
    assert not notices(caplog)


@pytest.mark.parametrize("source", ["model", "lookup"])
def test_with_the_costs_that_it_measures(stream, target, draft, source):
    model = stream(target, draft=draft if source == "model" else source)
    for ids in (ONE, IDS[1:, :1], ONE.repeat(1, 3)):
        masks = watch_masks(model)
        assert_same(model, reference(target), ids)
        # How many guesses pay depends on the machine, but each pass is that of a tree.
        assert {mask.ndim for mask in masks} == {4}


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "mistral", "sliding_window": 5},
        {"kind": "qwen2", "sliding_window": 5, "use_sliding_window": True, "max_window_layers": 2},
        {"kind": "mixtral"},
    ],
    ids=lambda fields: fields["kind"],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_trees_with_sliding_windows_and_experts(drafted, tmp_path, fields, attention):
    folder = write_confident(tmp_path / "target", **fields)
    draft = write_confident(tmp_path / "draft", 0.005, **fields)
    model = drafted(folder, draft, attn_implementation=attention)
    assert_same(model, reference(folder, attn_implementation=attention))
    assert speculator_of(model).takes_trees
    assert model.feed.stats().tokens_per_pass > 2


def test_lookup_repeats_the_prompt(drafted, target):
    text = itertools.cycle(range(20, 50))

    def recite(_, scores):
        return scores.index_fill(1, torch.tensor([next(text)]), 1e4)

    model = drafted(target, "lookup")
    found = greedy(model, torch.arange(20, 50)[None], 90, logits_processor=[recite])
    assert found[0].tolist() == [*range(20, 50)] * 4
    assert model.feed.stats().passes < 15


@pytest.mark.parametrize("trees", [True, False])
def test_sampling_keeps_the_distribution(drafted, target, tmp_path, trees):
    folder = write_confident(tmp_path / "target", num_hidden_layers=1)
    draft = write_confident(tmp_path / "draft", 0.02, num_hidden_layers=1)
    model = drafted(folder, draft, trees, per_token=100, host_memory="auto")
    loaded, count = reference(folder), 400

    @torch.no_grad()
    def probabilities_after(prefix):
        best = loaded(torch.tensor([[5, *prefix]])).logits[0, -1].topk(2)
        return zip(best.indices.tolist(), (best.values / 3).softmax(0).tolist(), strict=True)

    expected = {(): 1.0}
    for _ in range(3):
        expected = {
            (*text, t): p * q for text, p in expected.items() for t, q in probabilities_after(text)
        }
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 3.0, "top_k": 2, "max_new_tokens": 3}
    draws = (
        model.generate(torch.tensor([[5]]), eos_token_id=None, **options) for _ in range(count)
    )
    seen = Counter(tuple(draw[0, 1:].tolist()) for draw in draws)
    assert seen.keys() <= expected.keys()
    chi_squared = sum((seen[text] - p * count) ** 2 / (p * count) for text, p in expected.items())
    assert chi_squared < 24.3  # Seven degrees of freedom, at p = 0.001.
    assert model.feed.stats().tokens_per_pass > 1.1


def test_a_seed_gives_the_same_sample_as_without(drafted, target, draft):
    model, texts = drafted(target, draft), []
    for each in (model, reference(target)):
        torch.manual_seed(1)
        texts.append(greedy(each, ONE, 40, do_sample=True, top_p=0.9))
    assert torch.equal(*texts)
    assert model.feed.stats().tokens_per_pass > 1.5


def test_exact_is_transformers_assisted_decoding(stream, target, draft):
    options = {"ids": ONE, "count": 20, "min_new_tokens": None} | DETAILS
    model = stream(target, draft=draft, exact=True)
    found = greedy(model, **options)
    expected = greedy(reference(target), assistant_model=reference(draft), **options)
    assert torch.equal(torch.cat(found.logits), torch.cat(expected.logits))
    assert model.feed.stats().tokens_per_pass > 1.5


@pytest.mark.parametrize("trees", [True, False])
def test_it_stops_streams_and_continues_as_without(drafted, target, draft, trees):
    model, loaded = drafted(target, draft, trees), reference(target)
    whole = greedy(loaded, ONE, 30)
    ending = {"eos_token_id": int(whole[0, 21]), "min_new_tokens": None}
    streamer = transformers.TextIteratorStreamer(model.tokenizer)
    assert torch.equal(
        greedy(model, ONE, 30, streamer=streamer, **ending), greedy(loaded, ONE, 30, **ending)
    )
    assert "".join(streamer) == model.tokenizer.decode(greedy(loaded, ONE, 30, **ending)[0])
    assert model.feed.stats().tokens_per_pass > 1.5
    cache = transformers.DynamicCache(config=model.config)
    first = greedy(model, ONE, 9, past_key_values=cache)
    assert cache.get_seq_length() == first.shape[1] - 1
    longer = torch.cat([first, IDS[1:]], 1)
    assert torch.equal(greedy(model, longer, 9, past_key_values=cache), greedy(loaded, longer, 9))
    assert cache.get_seq_length() == longer.shape[1] + 8


SHORT = {"kind": "opt", "max_position_embeddings": 20, "tie_word_embeddings": False}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "rope_theta": 100.0}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}


@pytest.mark.parametrize("trees", [True, False])
@pytest.mark.parametrize(
    ("fields", "draft_fields", "options", "not_by_trees", "not_by_chains"),
    [
        ({}, {}, {"guidance_scale": 2.0}, None, "may keep state"),
        ({}, {}, {"cache_implementation": "dynamic"}, None, None),
        ({}, {"kind": "mistral", "sliding_window": 5}, {}, None, "too short"),
        ({}, SHORT, {}, None, "too short"),
        ({"rope_parameters": LONGROPE, "max_position_embeddings": 64}, {}, {}, "rotary", "rotary"),
        ({"sliding_window": 5}, {}, {}, "only the cache", "only the cache"),
    ],
    ids=["guidance", "named cache", "sliding draft", "short draft", "longrope", "unused window"],
)
def test_what_a_draft_could_disturb(
    drafted, tmp_path, caplog, trees, fields, draft_fields, options, not_by_trees, not_by_chains
):
    folder = write_confident(tmp_path / "target", **fields)
    draft = write_confident(tmp_path / "draft", 0.005, **fields | draft_fields)
    model, steps = drafted(folder, draft, trees), []
    speculator_of(model).draft.register_forward_hook(lambda *_: steps.append(0))
    assert_same(model, reference(folder), count=20, **options)
    reason = not_by_trees if trees else not_by_chains
    if reason:
        assert [reason in notice for notice in notices(caplog)] == [True]
    assert bool(steps) == (reason is None)


def test_a_sliding_cache_of_the_callers_is_filled(drafted, tmp_path):
    fields = {"kind": "mistral", "sliding_window": 64}
    folder = write_confident(tmp_path, **fields)
    model = drafted(folder, folder)
    cache = transformers.DynamicCache(config=model.config)
    found = greedy(model, ONE, 12, past_key_values=cache)
    assert torch.equal(found, greedy(reference(folder), ONE, 12))
    assert cache.get_seq_length() == found.shape[1] - 1
    assert model.feed.stats().passes < 12


def test_stop_strings_and_an_interrupt(drafted, target, draft, caplog):
    model, loaded = drafted(target, draft), reference(target)
    stop = {"stop_strings": ["word"], "tokenizer": model.tokenizer}
    assert assert_same(model, loaded, count=60, **stop).sequences.shape[1] < 72
    assert not notices(caplog)
    assert model.feed.stats().tokens_per_pass > 1.5

    def interrupt(*_):
        raise KeyboardInterrupt

    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        greedy(model, ONE, 20, past_key_values=cache, logits_processor=[interrupt])
    assert cache.get_seq_length() == 0


def test_a_long_prompt_gets_no_square_mask(drafted, target, draft):
    model = drafted(target, draft)
    masks = watch_masks(model)
    assert_same(model, reference(target), ONE.repeat(1, 100), 10)
    assert 0 < max(mask.numel() for mask in masks if mask is not None) < 1200**2 / 4
    assert model.feed.stats().passes < 10


def test_a_model_that_ignores_the_tree_is_found_out(drafted, target, draft):
    def drop_the_mask(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model = drafted(target, draft)
    model.register_forward_pre_hook(drop_the_mask, with_kwargs=True)
    assert_same(model, reference(target))
    assert speculator_of(model).takes_trees is False
    assert model.feed.stats().tokens_per_pass > 1.5  # By chains.


def test_a_vocabulary_padded_to_another_size(drafted, target, tmp_path):
    for size in (300, 400):
        model = drafted(target, write_confident(tmp_path / str(size), vocab_size=size))
        masks = watch_masks(model)
        assert_same(model, reference(target), torch.tensor([[310, 5, 315]]), 12)
        assert max(mask.shape[-2] for mask in masks[1:]) > 1  # Guesses were checked.


def test_concurrent_calls(drafted, target, draft):
    model, prompts = drafted(target, draft), [ONE, IDS[1:, :5], IDS[1:, 3:]]
    futures = at_once(model, [partial(greedy, model, ids, 20) for ids in prompts])
    for future, ids in zip(futures, prompts, strict=True):
        assert torch.equal(future.result(), greedy(reference(target), ids, 20))
    assert model.feed.stats().passes < 15


@pytest.mark.parametrize(
    ("ids", "options", "reason"),
    [
        (IDS, {}, "a batch"),
        (ONE, {"num_beams": 2}, "beam search"),
        (ONE, {"use_cache": False}, "usual cache"),
        (ONE, {"cache_implementation": "static"}, "usual cache"),
    ],
)
def test_it_falls_back_and_says_so_once(stream, target, draft, caplog, ids, options, reason):
    model, expected = stream(target, draft=draft), greedy(reference(target), ids, **options)
    for _ in range(2):
        assert torch.equal(greedy(model, ids, **options), expected)
    (notice,) = notices(caplog)
    assert reason in notice


def test_a_recurrent_model_cannot_take_a_token_back(stream, tmp_path, caplog):
    folder = write_llama(tmp_path, kind="mamba")
    assert torch.equal(greedy(stream(folder, draft="lookup"), ONE), greedy(reference(folder), ONE))
    assert len(notices(caplog)) == 1


def test_a_draft_that_does_not_pay_is_backed_off_from(stream, target, tmp_path, caplog):
    policy = DraftPolicy(cost_model=LinearCosts(0, 1e-4))
    model, steps = stream(target, draft=write_confident(tmp_path, seed=5), draft_policy=policy), []
    speculator_of(model).draft.register_forward_hook(lambda *_: steps.append(0))
    assert_same(model, reference(target), count=100)
    assert 0 < len(steps) < 25
    assert ["does not pay" in notice for notice in notices(caplog)] == [True]


def test_drafts_that_cannot_be_used(stream, target, tmp_path, draft, caplog):
    other = shutil.copytree(draft, tmp_path / "other")
    path = other / "tokenizer.json"
    path.write_text(path.read_text().replace('"word', '"mot'))
    assert_same(stream(target, draft=other), reference(target), count=3)
    assert "another tokenizer" in notices(caplog)[0]
    with pytest.raises(LayerfeedError, match="does not exist"):
        stream(target, draft=tmp_path / "none")
    with pytest.raises(LayerfeedError, match="draft= is a LlamaForCausalLM"):
        stream(target, draft=reference(draft))


def test_the_commands_report_tokens_a_pass(target, draft, capsys, stream):
    arguments = ["generate", str(target), "hello", "-n", "30", "--host-memory", "min"]
    arguments.append("--exact")  # So that the number of guesses does not depend on the machine.
    assert main(arguments) == 0
    plain = capsys.readouterr().out
    assert main([*arguments, "--draft", str(draft)]) == 0
    text, summary = capsys.readouterr()
    assert text == plain
    assert float(summary.partition(" tokens a pass")[0].split()[-1]) > 1.5
    assert plan(target, device="cpu").tokens_per_pass == 1
    with FileServer(target) as server:
        planned = plan(server.url, device="cpu", host_memory="min", draft=draft)
    assert f"about {planned.tokens_per_pass:.1f} tokens a pass" in str(planned)
    with_draft, without = stream(target, draft=draft), stream(target)
    assert (
        len({generate_batch(m, ["hi"], max_new_tokens=9)[0].text for m in (with_draft, without)})
        == 1
    )
