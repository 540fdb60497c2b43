"""When a private part of transformers or PEFT is gone, only what needs it stops, and says so."""

import subprocess
import sys

import peft
import pytest
import torch

from layerfeed import LayerfeedError, generate_batch, quantize
from layerfeed.common.hooks import Hook
from layerfeed.models import compat
from tests.models.loading.test_adapter import check, write_adapter
from tests.support.checkpoints import (
    IDS,
    assert_right,
    edit_json,
    greedy,
    reference,
    weight_files,
    write_llama,
    write_tokenizer,
)
from tests.support.distributed import process_group
from tests.support.drafts import slow_link
from tests.support.engine import GATED_DELTA
from tests.support.gradients import add_lora, assert_same_gradients, checkpoint, gradients_of
from tests.support.hooks import assert_told_once, hooks_named, removing_hooks
from tests.support.quantized import MOE

ONE = IDS[:1]
# Every model has a use for these, if only to count tokens or to hide a bar.
FOR_ALL = ["SET_BAR_HOOK", "EMPTY_BAR", "AUTO_COMPILE", "SAMPLE", "BEAM_SEARCH", "ASSISTED"]
FOR_TREES = ["DRAFT_LOOP", "CACHE_ARGUMENT", "ATTENTION_BACKEND", "ATTENTION_KERNEL"]
FOR_TREES += ["FULL_LAYER", "SLIDING_LAYER", "CACHED_STATES"]
FOR_CHAINS = ["CHAIN_LOOP", "CROPPABLE", "MAKE_GENERATOR", "GET_CANDIDATES", "UPDATE_STRATEGY"]
FOR_CHAINS += ["DRAFT_LENGTH", "DRAFT_THRESHOLDS", "STATEFUL_PROCESSORS", "LOOKUP_LENGTH"]
FOR_BATCHES = ["SPECIAL_TOKENS", "MAKE_PROCESSORS", "ATTENTION_BACKEND"]
FOR_BATCHES += ["EAGER_ATTENTION"]
FOR_HYBRIDS = ["RECURRENT_LAYERS"]
FOR_ROLLBACKS = ["STATE_LAYER", "RECORDING"]
FOR_ADAPTERS = ["ADAPTED_PARAMETER", "DELTA_FACTORS"]
FOR_GPUS = ["EXPERTS_KERNEL", "EXPERTS_FUNCTIONS", "PREFILL", "IS_ASSISTANT"]  # See tests/gpu too.
FOR_QUANTIZING = ["HEADS", "SHOULD_CONVERT", "IN_FLOAT32", "CONVERSIONS", "SEPARATED_EXPERTS"]
OTHERS = ["CLASS_FROM_CODE", "TIED_WEIGHTS", "EXPERTS_DECORATOR", "ROUTING", "EXPERTS_LAYOUT"]
OTHERS += ["CHECKPOINT_FUNCTION", "ADAPTER_MARK", "NOT_BROADCAST"]


@pytest.fixture
def without():
    with removing_hooks() as remove:
        yield remove


def test_each_hook_is_tried_without():
    def holds_hooks(name, value):
        is_group = name.isupper() and isinstance(value, tuple | dict)
        return isinstance(hooks_named(name)[0] if is_group else value, Hook)

    names = {name for name, value in vars(compat).items() if holds_hooks(name, value)}
    groups = (FOR_ALL, FOR_TREES, FOR_CHAINS, FOR_BATCHES, FOR_ADAPTERS, FOR_GPUS, OTHERS)
    groups += (FOR_QUANTIZING, FOR_HYBRIDS, FOR_ROLLBACKS)
    assert names == {name for group in groups for name in group}


def test_a_plain_model_needs_none_of_the_features(stream, tiny, without, caplog):
    for name in {
        *FOR_TREES,
        *FOR_CHAINS,
        *FOR_BATCHES,
        *FOR_ADAPTERS,
        *FOR_GPUS,
        *OTHERS,
        *FOR_QUANTIZING,
    }:
        without(name)
    model = stream(tiny)
    assert torch.equal(greedy(model), greedy(reference(tiny)))
    assert model.feed.stats().tokens == 8
    assert "it needs" not in caplog.text


def test_a_plain_model_does_not_import_speculation(tiny):
    program = (
        "import sys, layerfeed\n"
        f"layerfeed.AutoModel.from_pretrained({str(tiny)!r}).generate(max_new_tokens=1)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "layerfeed.models.open" in modules
    assert "layerfeed.models.speculation" not in modules


@pytest.mark.parametrize("name", FOR_ALL)
def test_any_model_still_generates(stream, tiny, without, caplog, name):
    without(name)
    for beams in (1, 2):
        found = greedy(stream(tiny), num_beams=beams)
        assert torch.equal(found, greedy(reference(tiny), num_beams=beams))
    assert_told_once(caplog)


@pytest.mark.parametrize("name", FOR_TREES + FOR_CHAINS)
def test_a_draft_leaves_the_text_unchanged(stream, target, draft, without, caplog, name):
    without(name)
    source = "lookup" if name == "LOOKUP_LENGTH" else draft
    model = stream(target, draft=source, draft_policy=slow_link(trees=name in FOR_TREES))
    for _ in range(2):
        assert torch.equal(greedy(model, ONE, 8), greedy(reference(target), ONE, 8))
    assert_told_once(caplog)


def test_a_loop_that_takes_its_arguments_in_another_way(stream, target, draft, without, caplog):
    model, loaded = stream(target, draft=draft), reference(target)
    plain = type(loaded)._sample

    def by_position(self, ids, logits_processor, stopping_criteria, generation_config, **inputs):
        loop = type(self)._sample
        return loop(self, ids, logits_processor, stopping_criteria, generation_config, **inputs)

    found = greedy(model, ONE, custom_generate=by_position)
    assert torch.equal(found, greedy(loaded, ONE, custom_generate=plain))
    assert "Decoding with a draft is off" in caplog.text
    assert "Counting the tokens of greedy decoding and sampling is off" in caplog.text


@pytest.mark.parametrize("name", FOR_BATCHES)
def test_a_batch_gives_the_same_tokens(stream, tiny, without, caplog, name):
    prompts, options = ["a", "a longer one"], {"max_new_tokens": 3, "repetition_penalty": 1.5}
    expected = generate_batch(stream(tiny), prompts, **options)
    without(name)
    model = stream(tiny, attn_implementation="eager")
    assert generate_batch(model, prompts, **options) == expected
    assert_told_once(caplog)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs transformers 5.27")
def test_states_of_an_unknown_kind_are_not_merged(stream, ram_path, without, caplog):
    write_tokenizer(write_llama(ram_path, **GATED_DELTA))
    expected = generate_batch(stream(ram_path), ["a", "bc"], max_new_tokens=2)
    without("RECURRENT_LAYERS")
    assert generate_batch(stream(ram_path), ["a", "bc"], max_new_tokens=2) == expected
    assert "recurrent layers together is off" in caplog.text


@pytest.mark.skipif(not compat.continues_recurrence(), reason="It needs transformers 5.27")
@pytest.mark.parametrize("name", FOR_ROLLBACKS)
def test_recurrent_layers_go_without_the_draft(stream, ram_path, without, caplog, name):
    folder = write_llama(ram_path, **GATED_DELTA)
    without(name)
    model = stream(folder, draft="lookup")
    assert torch.equal(greedy(model, ONE), greedy(reference(folder), ONE))
    assert_told_once(caplog)


def test_a_rule_that_cannot_be_applied_is_an_error(stream, tiny, without):
    without("MAKE_PROCESSORS")
    with pytest.raises(LayerfeedError, match="rules to a batch cannot work"):
        generate_batch(stream(tiny), ["a"], max_new_tokens=3, min_new_tokens=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FOR_ADAPTERS)
def test_an_adapter_still_changes_the_experts(stream, tmp_path, without, caplog, name):
    base = write_llama(tmp_path / "base", **MOE)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapter = write_adapter(base, tmp_path / "lora", **targets)
    without(name)
    check(stream(base, adapter=adapter), base, adapter, rtol=0, atol=1e-4)
    assert_told_once(caplog)


def test_experts_that_are_marked_in_another_way(stream, tmp_path, monkeypatch, without, caplog):
    folder = write_llama(tmp_path, **MOE)
    experts = type(reference(folder).model.layers[0].mlp.experts)
    monkeypatch.delattr(experts.forward, "__wrapped__")
    monkeypatch.setattr("transformers.integrations.moe.use_experts_implementation", lambda cls: cls)
    assert_right(stream(folder), folder)
    assert caplog.text.count("Reading only the experts that are picked is off") == 1


def test_a_routing_that_cannot_be_read(without, caplog):
    assert compat.picked_experts((torch.ones(2),), {}) == []
    assert "Reading the picked experts ahead is off" in caplog.text


def test_experts_of_an_unknown_layout_run_their_own_code(stream, tmp_path, without, caplog):
    folder = write_llama(tmp_path, **MOE)
    without("EXPERTS_LAYOUT")
    assert_right(stream(folder), folder)
    assert_told_once(caplog)


@pytest.mark.parametrize("name", ["EXPERTS_KERNEL", "EXPERTS_FUNCTIONS"])
def test_the_kernel_of_experts_is_left_to_transformers(tmp_path, without, caplog, name):
    experts = reference(write_llama(tmp_path, **MOE)).model.layers[0].mlp.experts
    without(name)
    assert compat.experts_without_copies(experts) is None
    assert_told_once(caplog)


def test_checkpointed_blocks_are_read_on_demand(stream, tiny, without, caplog):
    without("CHECKPOINT_FUNCTION")
    found = gradients_of(checkpoint(add_lora(stream(tiny))))
    assert_same_gradients(found, gradients_of(add_lora(reference(tiny))))
    assert_told_once(caplog)


def test_an_added_adapter_is_not_saved_with_the_weights(stream, tiny, tmp_path, without, caplog):
    model = stream(tiny)
    model.add_adapter(peft.LoraConfig())
    without("ADAPTER_MARK")
    with pytest.raises(LayerfeedError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    assert_told_once(caplog)


def test_the_weights_are_not_broadcast(stream, tiny, tmp_path, without):
    without("NOT_BROADCAST")
    with process_group(tmp_path), pytest.raises(LayerfeedError, match=r"Parallel.*cannot work"):
        torch.nn.parallel.DistributedDataParallel(add_lora(stream(tiny)))


def test_code_of_a_repository_is_refused(stream, copy, without):
    (copy / "own.py").write_text("from transformers import LlamaForCausalLM as OwnModel\n")
    auto_map = {"AutoModelForCausalLM": "own.OwnModel"}
    edit_json(copy / "config.json", auto_map=auto_map, architectures=["OwnModel"])
    without("CLASS_FROM_CODE")
    with pytest.raises(LayerfeedError, match=r"own code cannot work.*Upgrade layerfeed"):
        stream(copy, trust_remote_code=True)


def test_a_missing_shard_is_not_trusted_to_be_harmless(stream, copy, without):
    weight_files(copy)[-1].unlink()
    without("TIED_WEIGHTS")
    with pytest.raises(LayerfeedError, match="tied weights cannot work"):
        stream(copy)


@pytest.mark.parametrize("name", FOR_QUANTIZING)
def test_quantizing_does_not_guess_at_the_layers(ram_path, without, name):
    source = write_llama(ram_path / "source", **MOE)
    without(name)
    with pytest.raises(LayerfeedError, match=r"uantiz.* cannot work"):
        quantize(source, ram_path / "dest")
