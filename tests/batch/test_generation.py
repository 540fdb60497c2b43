"""`generate_batch` and `score`."""

import _thread
import platform
import random
import sys
import threading
from collections import Counter
from functools import partial

import psutil
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from layerfeed import LayerfeedError, generate_batch, score
from layerfeed.batch.generation import generate_within
from layerfeed.batch.rows import Row
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.scoring import Scoring
from layerfeed.models.running import logits
from tests.support.checkpoints import (
    TINY,
    edit_json,
    greedy,
    reference,
    weight_bytes,
    write_llama,
    write_model,
    write_tokenizer,
)
from tests.support.engine import with_room

CHANCE = random.Random(0)
LISTS = [[CHANCE.randrange(3, 259) for _ in range(CHANCE.randrange(1, 60))] for _ in range(40)]


def alone(loaded, ids, count, **options):
    new = greedy(loaded, torch.tensor([ids]), count, min_new_tokens=0, **options)[0]
    return new[-(len(new) - 1) if loaded.config.is_encoder_decoder else len(ids) :].tolist()


def assert_scores(model, loaded, lists=LISTS, tolerance=1e-4):
    assert_right_scores(score(model, lists), loaded, lists, tolerance)


@torch.no_grad()
def assert_right_scores(results, loaded, lists=LISTS, tolerance=1e-4):
    for result, ids in zip(results, lists, strict=True):
        expected = loaded(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
        expected = expected.gather(1, torch.tensor(ids)[1:, None])[:, 0]
        assert result.token_ids == ids
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=0, atol=tolerance)


def test_ninety_six_chat_rows_take_eight_passes(stream, tiny):
    model, loaded = stream(tiny, exact=True), reference(tiny)
    chats = [[{"role": "user", "content": f"row {n} " * (n % 7)}] for n in range(96)]
    completions = generate_within(model, chats, 8, {}, with_room(model, tokens_at_once=300))
    assert model.feed.stats().passes == 8
    assert model.feed.stats().bytes_read < 8.2 * weight_bytes(tiny)
    for chat, completion in zip(chats[::5], completions[::5], strict=True):
        ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert completion.token_ids == alone(loaded, ids, 8)
        assert completion.text == model.tokenizer.decode(
            completion.token_ids, skip_special_tokens=True
        )
        assert completion.finish_reason == ("stop" if completion.token_ids[-1] == 2 else "length")


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 3.0, "eos_token_id": [*range(40)]}])
def test_with_little_memory_new_rows_start_as_others_finish(stream, tiny, options):
    model, loaded = stream(tiny), reference(tiny)
    memory = with_room(model, waiting=700_000, tokens_at_once=100)
    completions = generate_within(model, LISTS, 6, options, memory)
    assert [c.token_ids for c in completions] == [alone(loaded, ids, 6, **options) for ids in LISTS]
    assert 12 < model.feed.stats().passes < 100


def test_an_encoder_decoder_model(stream, tmp_path):
    config = transformers.T5Config(vocab_size=320, d_model=32, d_ff=64, num_layers=2, d_kv=8)
    config.decoder_start_token_id = 0
    loaded = transformers.T5ForConditionalGeneration(config).eval()
    write_tokenizer(write_model(loaded, tmp_path))
    completions = generate_batch(model := stream(tmp_path), LISTS[:9], max_new_tokens=4)
    assert [c.token_ids for c in completions] == [alone(loaded, ids, 4) for ids in LISTS[:9]]
    with pytest.raises(LayerfeedError, match="decoder-only"):
        score(model, ["text"])


def test_a_stop_string_ends_its_row_and_is_cut(stream, tiny):
    model, letters = stream(tiny), {"suppress_tokens": [*range(67), *range(93, 320)]}
    (whole,) = generate_batch(model, ["Hello"], max_new_tokens=12, temperature=5, seed=1, **letters)
    stop = whole.text[5:8]
    (cut,) = generate_batch(
        model, ["Hello"], max_new_tokens=12, temperature=5, seed=1, stop=["#", stop], **letters
    )
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert len(cut.token_ids) == len(cut.text) + 3


def test_a_special_token_as_a_stop(stream, tiny):
    options = {"max_new_tokens": 5, "sequence_bias": [[[1], 100.0]], "stop": "<s>"}
    (completion,) = generate_batch(stream(tiny), ["Hello"], **options)
    assert (completion.token_ids, completion.finish_reason) == ([1], "stop")


def test_padding_does_not_count_towards_the_checkpoints_least_length(stream, copy):
    edit_json(copy / "generation_config.json", min_length=14, sequence_bias=[[[2], 100.0]])
    lists = [[7] * length for length in (8, 10, 12, 14)]
    completions = generate_batch(stream(copy), lists, max_new_tokens=9)
    assert [len(completion.token_ids) for completion in completions] == [7, 5, 3, 1]


def test_sampling_has_the_models_distribution(stream, tiny):
    model, count = stream(tiny, host_memory="auto"), 3000
    drawn = generate_batch(
        model, [LISTS[0][:3]] * count, max_new_tokens=1, temperature=0.2, top_k=5, seed=0
    )
    with torch.no_grad():
        best = reference(tiny)(torch.tensor([LISTS[0][:3]])).logits[0, -1].topk(5)
    counts = Counter(completion.token_ids[0] for completion in drawn)
    assert counts.keys() == set(best.indices.tolist())
    expected = (best.values / 0.2).softmax(0) * count
    seen = torch.tensor([counts[token] for token in best.indices.tolist()])
    assert ((seen - expected) ** 2 / expected).sum() < 18.5  # Chi-squared, at p = 0.001.


def test_a_seed_gives_the_same_row_in_any_company(stream, tiny):
    model, options = stream(tiny), {"max_new_tokens": 6, "top_p": 0.9}
    many = generate_batch(model, LISTS[:10], seed=5, **options)
    assert generate_batch(model, LISTS[3:4], seed=8, **options) == many[3:4]
    assert generate_batch(model, LISTS[3:4], seed=9, **options) != many[3:4]
    repeats = []
    for _ in range(2):
        torch.manual_seed(0)
        repeats.append(generate_batch(model, LISTS[:3], **options))
    assert repeats[0] == repeats[1]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("one prompt", {}, r"must be a list.*\[prompt\]"),
        (["fine", ""], {}, r"prompts\[1\]: It is empty"),
        ([[5, 999]], {}, "outside 0 to 319"),
        ([[{"role": "user"}]], {}, '"content" must be text'),
        ([None], {}, "Give a string"),
        (["fine"], {"max_new_tokens": 0}, "max_new_tokens.*above 0"),
        (["fine"], {"temperature": -1}, "temperature.*0 or more"),
        (["fine"], {"repetition_penalty": -1.0}, "repetition_penalty.*above 0"),
        (["fine"], {"eos_token_id": "</s>"}, "refuses eos_token_id"),
        (["fine"], {"num_beams": 2}, "does not take 'num_beams'"),
    ],
)
def test_bad_arguments(stream, tiny, prompts, options, message):
    model = stream(tiny)
    with pytest.raises(LayerfeedError, match=message):
        generate_batch(model, prompts, **{"max_new_tokens": 2} | options)
    assert model.feed.stats().bytes_read == 0


def test_nothing_gives_nothing(stream, tiny):
    model = stream(tiny)
    assert generate_batch(model, [], max_new_tokens=1) == score(model, []) == []
    assert score(model, [[7]])[0].logprobs == []
    assert score(model, ["Hi"])[0].token_ids == model.tokenizer("Hi")["input_ids"]


def test_the_row_at_fault_is_named_and_nothing_runs_on(stream, tmp_path):
    folder = write_llama(tmp_path, kind="gpt2", max_position_embeddings=32)
    write_tokenizer(folder)
    model = stream(folder)
    with pytest.raises(LayerfeedError, match=r"item 1 \(33 tokens\): IndexError"):
        generate_batch(model, [[5] * 30, [5] * 33, [5] * 2], max_new_tokens=2)
    assert not [thread for thread in threading.enumerate() if thread.name == "layerfeed-batch"]
    assert_scores(model, reference(folder), [[5, 6, 7]])


def test_ctrl_c_ends_the_micro_batches(stream, tiny):
    model, calls = stream(tiny), []
    memory = with_room(model, tokens_at_once=100)
    hook = model.model.norm.register_forward_hook(
        lambda *_: calls.append(0) or (_thread.interrupt_main() if len(calls) == 30 else None)
    )
    with pytest.raises(KeyboardInterrupt):
        generate_within(model, LISTS, 500, {"min_new_tokens": 500}, memory)
    hook.remove()
    assert not [thread for thread in threading.enumerate() if thread.name == "layerfeed-batch"]
    assert_scores(model, reference(tiny), LISTS[:3])


class LogitsSeen(TorchDispatchMode):
    """Notes the size of each real tensor that is as wide as the vocabulary."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_real = type(result) is torch.Tensor and not result.is_meta
        if is_real and result.shape[-1:] == (TINY["vocab_size"],):
            self.sizes.append(result.numel())
        return result


class WatchedScoring(Scoring):
    """A mode holds for one thread, so each micro-batch enters its own."""

    def __init__(self, model):
        super().__init__(model)
        self.logit_counts = []

    def __call__(self, batch, finish):
        with LogitsSeen(self.logit_counts):
            super().__call__(batch, finish)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True},
        {"kind": "gemma2", "final_logit_softcapping": 0.5, "head_dim": 16},
        {"kind": "cohere", "logit_scale": 3.0},
        {"kind": "granite", "logits_scaling": 0.2},
        {"kind": "phi"},
    ],
    ids=lambda fields: fields.get("kind", str(fields)),
)
def test_scoring_takes_one_pass_and_no_whole_logits(stream, tmp_path, monkeypatch, fields, exact):
    monkeypatch.setattr(logits, "_TILE_ON_CPU", 5000)
    folder = write_llama(tmp_path, **fields)
    model = stream(folder, exact=exact)
    work = WatchedScoring(model)
    rows = [Row(index, ids) for index, ids in enumerate(LISTS)]
    results = run_in_order(model, work, rows, with_room(model, tokens_at_once=200))
    assert_right_scores(results, reference(folder))
    # A tile has 64 tokens. In slices of the head, none is as wide as the vocabulary.
    assert max(work.logit_counts, default=0) <= 64 * TINY["vocab_size"]
    assert work.logit_counts or not exact
    assert model.feed.stats().passes == 1
    assert model.feed.stats().bytes_read < 1.3 * weight_bytes(folder)


def test_a_step_after_the_head_that_needs_all_logits(stream, tiny):
    def centre(module, inputs, output):
        output[..., :5] = -3
        return output / output.std(-1, keepdim=True)

    model, loaded = stream(tiny), reference(tiny)
    for each in (model, loaded):
        each.lm_head.register_forward_hook(centre)
    assert_scores(model, loaded)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that keeps freed memory")
def test_a_batch_gives_freed_memory_back(stream, tiny):
    model, survivors, sizes = stream(tiny), [], []

    def leave_gaps(*_):
        blocks = [b"x" * 100_000 for _ in range(3000)]
        survivors.extend(blocks[::50])
        sizes.append(psutil.Process().memory_info().rss)

    model.register_forward_hook(leave_gaps)
    score(model, LISTS[:1])
    assert psutil.Process().memory_info().rss < sizes[0] - 200e6


@pytest.mark.skipif(sys.platform != "linux", reason="It is GNU's OpenMP that counts idle threads")
def test_the_callers_idle_threads_leave_the_cores_to_the_batch(stream, tiny, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    model, process = stream(tiny), psutil.Process()
    torch.set_num_threads(5)
    before = {thread.id for thread in process.threads()}
    torch.ones(1 << 20).sum()
    team = {thread.id for thread in process.threads()} - before
    assert team
    generate_batch(model, [[5]], max_new_tokens=1)
    assert not team & {thread.id for thread in process.threads()}
