"""A step of `finetune`: its gradients, its reads and its memory."""

import gc
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerfeed import LayerfeedError
from layerfeed.api.options import parse_options
from layerfeed.common.hooks import warn_once
from layerfeed.models.running.feed import runtime_of
from layerfeed.training.step import backprop, micro_batch
from layerfeed.training.step.backprop import Backprop
from layerfeed.training.step.opening import open_for_training
from tests.support.checkpoints import reference, weight_bytes, write_confident, write_llama
from tests.support.gradients import (
    BLOCK,
    DEEP,
    add_lora,
    assert_same_gradients,
    assert_same_step,
    examples,
    expanded,
    plain_step_of,
    ragged,
    step_of,
    take_gradients,
)
from tests.support.quantized import MOE, write_bnb, write_compressed
from tests.support.reads import watch_reads

ROWS = ragged(30, 7, 29, 2, 18, 30)
KINDS = {
    "dense": {},
    "tied": {"tie_word_embeddings": True},
    "capped logits": {"kind": "gemma2", "head_dim": 16, "final_logit_softcapping": 0.5},
    "a head with a bias": {"kind": "phi"},
    "a mixture": MOE,
    "blocks that share keys": {
        "kind": "gemma4_text",
        "head_dim": 16,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
    },
}


@pytest.fixture(autouse=True)
def warnings_afresh():
    warn_once.cache_clear()


def calls_of(module):
    shapes = []
    module.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("budget", [{"least_cap": 8192}, {"host_memory": "1GB"}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_any_micro_batches_give_the_gradients_of_each_row_alone(
    stream, ram_path, kind, budget, caplog
):
    folder = write_llama(ram_path, **KINDS[kind])
    loaded = add_lora(reference(folder, attn_implementation="eager"))
    model = add_lora(stream(folder, attn_implementation="eager", **budget))
    expected, shapes = plain_step_of(loaded, ROWS), calls_of(model.model.layers[0])
    assert_same_step(step_of(model, ROWS, 30), expected)
    assert_same_step(step_of(model, ROWS), expected)
    assert shapes == [(1, 30), (1, 30), (1, 29), (1, 18), (2, 7), (4, 30), (2, 7)]
    targets = sum(int(row.is_target.sum()) for row in ROWS)
    assert Backprop(model).evaluate(ROWS) / targets == pytest.approx(expected[0], rel=1e-5)
    assert "WARNING  layerfeed" not in caplog.text


def test_a_sure_token_keeps_its_gradient_in_bfloat16(stream, ram_path):
    """Its probability is within bfloat16's rounding of 1."""
    loaded = reference(write_confident(ram_path))
    loaded.lm_head.weight.data *= 4
    loaded.to(torch.bfloat16).save_pretrained(ram_path)
    loaded = reference(ram_path, dtype=torch.float32)
    logits = loaded(input_ids=torch.arange(3, 250)[:, None]).logits[:, 0]
    chances, following = logits.softmax(-1).max(-1)
    sure = ((chances > 0.999) & (chances < 0.9999)).nonzero()[0, 0]
    rows = examples([torch.stack([sure + 3, following[sure]])])
    only = "3.mlp.down_proj"
    _, expected = plain_step_of(add_lora(loaded, only=only), rows)
    _, found = step_of(add_lora(stream(ram_path, least_cap=8192), only=only), rows)
    for name, gradient in expected.items():
        assert torch.cosine_similarity(found[name].flatten(), gradient.flatten(), 0, 0) > 0.98


def test_a_quantized_head(stream, ram_path, caplog):
    options = {"load_in_4bit": True, "llm_int8_skip_modules": []}
    model = stream(write_bnb(ram_path, dtype=torch.float32, **options))
    assert model.lm_head.weight.state.pieces[0].blocks
    expected = plain_step_of(add_lora(expanded(model)), ROWS)
    caplog.clear()
    assert_same_step(step_of(add_lora(stream(ram_path / "quantized")), ROWS), expected)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["dense", "a mixture"])
def test_recomputing_uses_the_same_masks(stream, ram_path, kind, monkeypatch):
    """Micro-batches take turns inside each block, and must not draw each other's numbers."""
    folder = write_llama(ram_path, attention_dropout=0.3, **KINDS[kind])
    loaded, rows, seeds = add_lora(reference(folder), dropout=0.3).train(), ragged(9, 8, 7), []
    reseed = backprop.reseed
    monkeypatch.setattr(backprop, "reseed", lambda on, seed: seeds.append(seed) or reseed(on, seed))
    model = add_lora(stream(folder), dropout=0.3)
    before = torch.get_rng_state()
    _, found = step_of(model, rows, 9, seed=5)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(set(seeds)) == 3

    expected = dict.fromkeys(found, 0)
    counts = [int(row.is_target.sum()) for row in rows]
    for row, seed, count in zip(rows, seeds, counts, strict=True):
        torch.manual_seed(seed)
        for name, gradient in plain_step_of(loaded, [row])[1].items():
            expected[name] += gradient * count / sum(counts)
    assert_same_gradients(found, expected)
    again = step_of(model, rows, 9, seed=5)[1]
    assert all(torch.equal(again[name], found[name]) for name in found)


@pytest.mark.parametrize(
    ("fields", "budget", "most"),
    [
        (DEEP | {"num_hidden_layers": 16}, 2 * BLOCK + 20_000, 2),
        (DEEP | {"num_hidden_layers": 8}, BLOCK // 2, 3.1),
        (MOE | {"num_hidden_layers": 6}, "min", 2.4),
    ],
    ids=["whole blocks", "blocks in parts", "a mixture"],
)
def test_the_reads_do_not_depend_on_the_micro_batches(ram_path, fields, budget, most):
    folder = write_llama(ram_path, **fields)
    rows = examples(torch.arange(8 * 16).view(8, 16) % 32)
    reads = []
    for tokens_at_once in (8 * 16, 32):
        model = open_for_training(*parse_options(folder, {"device": "cpu", "host_memory": budget}))
        with model.feed:
            shapes = calls_of(add_lora(model).model.layers[0])
            for _ in range(2):
                step_of(model, rows, tokens_at_once)
            stats = model.feed.stats()
        assert len(shapes) == 2 * 8 * 16 // tokens_at_once
        assert stats.passes == 2
        reads.append(stats.bytes_read / 2 / weight_bytes(folder))
    assert reads[1] == pytest.approx(reads[0], rel=0.03)
    assert 1.5 < reads[1] < most


def test_micro_batches_keep_in_step_while_resident_units_are_first_read(stream, ram_path):
    """Only the first to reach such a unit is lent it, so the others must not run ahead of it."""
    folder = write_llama(ram_path, **MOE | {"num_hidden_layers": 4, "num_experts": 16})
    model = add_lora(stream(folder, host_memory="2.4MB"))
    pipeline = runtime_of(model).pipeline
    assert all(pipeline.residency.keeps(unit) for unit in pipeline.units if unit.recurs)
    reads = watch_reads(model)
    step_of(model, examples(torch.arange(3 * 64).view(3, 64)), 64)
    counts = [reads.count(name) for name in set(reads) if "experts[" in name]
    assert sum(counts) <= 2.1 * len(counts)


def test_a_micro_batch_that_waits_for_a_block_expands_no_weight(stream, ram_path, caplog):
    model = add_lora(stream(write_compressed(ram_path, "W4A16"), least_cap=200_000))
    step_of(model, ROWS, 30)
    assert "needed whole" not in caplog.text


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def test_the_logits_are_never_whole(stream, ram_path):
    model = add_lora(stream(write_llama(ram_path, vocab_size=8192, num_hidden_layers=1)))
    with Largest() as largest:
        step_of(model, examples(torch.arange(200)[None]))
    assert 200 * 160 <= largest.elements < 200 * 8192 / 4


def test_only_the_inputs_of_blocks_wait_for_the_backward_pass(stream, tiny, monkeypatch):
    def count_activations(*args, **options):
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        held.extend(each for each in tensors if each.shape[:2] == (1, 77))
        return loss(*args, **options)

    held, loss = [], micro_batch.CrossEntropy
    monkeypatch.setattr(micro_batch, "CrossEntropy", count_activations)
    step_of(add_lora(stream(tiny)), examples(torch.arange(77)[None]))
    assert not any(each.shape[-1] == 160 for each in held)
    # Four blocks, and what the last norm has saved.
    assert 4 <= sum(each.shape[-1] == 64 for each in held) <= 4 + 4


def test_a_model_that_needs_its_logits_whole_says_so(stream, tiny, caplog):
    models = add_lora(stream(tiny)), add_lora(reference(tiny))
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.cumsum(-1))
    assert_same_step(step_of(models[0], ROWS), plain_step_of(models[1], ROWS))
    assert "holds all the logits" in caplog.text


def test_a_trainable_head(stream, tiny):
    models = add_lora(stream(tiny)), add_lora(reference(tiny))
    for model in models:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    assert_same_step(step_of(models[0], ROWS), plain_step_of(models[1], ROWS))


def test_rows_that_do_not_fit_together_take_more_passes(stream, tiny, caplog):
    model = add_lora(stream(tiny))
    step = Backprop(model)
    step._sizes = replace(step._sizes, room=replace(step._sizes.room, waiting=1_000_000, working=0))
    assert 30 < step._sizes.longest_row < 200
    step.accumulate(ROWS, scale=1 / sum(int(row.is_target.sum()) for row in ROWS), seed=0)
    assert model.feed.stats().passes > 1
    assert "do not all fit in memory" in caplog.text
    assert_same_gradients(take_gradients(model), plain_step_of(add_lora(reference(tiny)), ROWS)[1])


def test_a_step_that_runs_out_of_memory_begins_again(stream, tiny, caplog):
    def fail_if_wide(_, gradient, __):
        if gradient[0].shape[:2].numel() > most:
            raise torch.OutOfMemoryError("out of memory")

    model, most = add_lora(stream(tiny)), 30
    model.model.layers[1].mlp.register_full_backward_hook(fail_if_wide)
    assert_same_step(step_of(model, ROWS, 200), plain_step_of(add_lora(reference(tiny)), ROWS))
    assert "memory ran out" in caplog.text
    most = 29
    with pytest.raises(LayerfeedError, match="single row, of up to 30 tokens"):
        step_of(model, ROWS)


def test_a_step_whose_rows_do_not_fit_together_takes_more_passes(stream, tiny, monkeypatch):
    def fail_if_many(step, batches, *others):
        if sum(map(len, batches)) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return one_pass(step, batches, *others)

    one_pass = Backprop._one_pass
    monkeypatch.setattr(Backprop, "_one_pass", fail_if_many)
    expected = plain_step_of(add_lora(reference(tiny)), ROWS)
    assert_same_step(step_of(add_lora(stream(tiny)), ROWS, 200), expected)


def test_a_step_ignores_the_callers_autocast(stream, tiny):
    model = add_lora(stream(tiny))
    with torch.autocast("cpu", torch.bfloat16):
        found = step_of(model, ROWS, 30)
    assert_same_step(found, plain_step_of(add_lora(reference(tiny)), ROWS))


def test_a_failure_ends_the_other_micro_batches(stream, tiny):
    def fail(_, args):
        if args[0].shape[1] == 18:
            raise KeyError("from a hook")

    model = add_lora(stream(tiny))
    reached = calls_of(model.model.layers[3])
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(KeyError):
        step_of(model, ROWS, 30)
    assert not reached
    assert "forward" not in vars(model.model.layers[0])
    assert not runtime_of(model).pipeline.scheduler.in_pass()
    assert_same_step(step_of(model, ROWS, 30), plain_step_of(add_lora(reference(tiny)), ROWS))
