"""What we rely on in the private parts of transformers and PEFT.

`test_missing_hooks.py` shows what happens when one of them is gone.
"""

import inspect
import logging
import sys
from collections import Counter

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.rwkv import modeling_rwkv

from layerfeed.models import compat
from layerfeed.models.experts.summing import Routing, sum_experts
from tests.models.loading.test_adapter import write_adapter
from tests.support.checkpoints import IDS, TINY, edit_tensors, greedy, reference, write_llama
from tests.support.distributed import process_group
from tests.support.quantized import MOE

ONE = IDS[:1]


def build(kind="llama", attention=None, **fields):
    config = transformers.AutoConfig.for_model(kind, **TINY | fields)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def overriding(model, members):
    base = type(model)
    model.__class__ = type(base.__name__, (base,), {"__module__": base.__module__, **members})
    return model


def watching(model, hook, seen):
    """Note the arguments of each call of a private method."""

    def wrap(method):
        def note(self, *args, **kwargs):
            seen.append((args, dict(kwargs)))
            return method(self, *args, **kwargs)

        return note

    return overriding(model, compat.override(type(model), hook, wrap))


def test_a_class_comes_from_a_folder_of_code(tmp_path, monkeypatch):
    cache = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "own.py").write_text("class Own:\n    answer = 42\n")
    assert compat.class_from_code("own.Own", tmp_path / "code").answer == 42


def test_tied_weights_are_listed():
    tied = compat.tied_weights(build(tie_word_embeddings=True))
    assert tied == {"lm_head.weight": "model.embed_tokens.weight"}
    assert compat.tied_weights(build(tie_word_embeddings=False)) == {}


@pytest.fixture
def loader_log(caplog):
    """transformers' log does not reach pytest by itself."""
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_the_report_and_the_bar_are_held_back(tmp_path, loader_log, capsys, request):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    extra = {"unused": torch.ones(1), "lm_head.weight": torch.ones(320, 64)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | extra)
    transformers.logging.enable_progress_bar()
    request.addfinalizer(transformers.logging.disable_progress_bar)
    phrases = ("LOAD REPORT", "NOT tie")

    with compat.quiet_loading() as messages:
        reference(folder)
    assert all(phrase in "".join(messages) for phrase in phrases)
    assert not any(phrase in loader_log.text for phrase in phrases)
    assert "Loading weights" not in capsys.readouterr().err

    reference(folder)
    assert all(phrase in loader_log.text for phrase in phrases)
    assert "Loading weights" in capsys.readouterr().err


def test_the_report_names_a_tensor_that_could_not_be_assembled(tmp_path):
    folder = write_llama(tmp_path, kind="mixtral")
    name = "model.layers.2.block_sparse_moe.experts.5.w1.weight"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {name: torch.ones(3)})
    with compat.quiet_loading() as messages, pytest.raises(RuntimeError):
        reference(folder)
    assert compat.failed_conversions(messages) == ["model.layers.2.mlp.experts.gate_up_proj"]


def test_a_model_tells_how_it_attends():
    assert compat.uses_attention_interface(build())
    assert not compat.uses_attention_interface(build("bloom"))
    for kernel in ("eager", "sdpa"):
        assert compat.attention_implementation(build(attention=kernel).config) == kernel


def test_the_source_of_a_model_tells_what_its_config_does_not():
    assert compat.builds_sliding_masks(build("mistral"))
    assert not compat.builds_sliding_masks(build())
    assert compat.source_mentions(build("mpt"), "position_bias")
    assert not compat.source_mentions(build(), "position_bias")


def test_the_cache_goes_in_and_out_under_one_name():
    model, name = build(), compat.cache_argument()
    cache = DynamicCache(config=model.config)
    assert name in inspect.signature(model.forward).parameters
    assert model(input_ids=ONE, **{name: cache})[name] is cache

    details = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    theirs = greedy(model, ONE, **details)
    ours = compat.detailed_output(theirs.sequences, theirs.scores, theirs.logits, theirs[name])
    assert type(ours) is type(theirs)
    assert list(ours) == list(theirs)


@torch.no_grad()
def test_editing_the_states_takes_tokens_out_of_a_cache():
    model = build().eval()
    cache = DynamicCache(config=model.config)
    caching = {compat.cache_argument(): cache}
    compat.edit_states(cache, lambda _: pytest.fail("An empty layer has no states."))
    whole = model(input_ids=ONE, **caching).logits
    compat.edit_states(cache, lambda states: states[..., :5, :])
    assert cache.get_seq_length() == 5
    torch.testing.assert_close(model(input_ids=ONE[:, 5:], **caching).logits, whole[:, 5:])


def test_the_kinds_of_cache_layers():
    full, sliding, recurrent = (
        DynamicCache(config=build(kind, **fields).config)
        for kind, fields in (("llama", {}), ("mistral", {"sliding_window": 4}), ("mamba", {}))
    )
    assert compat.has_plain_layers(full, may_slide=False)
    assert not compat.has_plain_layers(sliding, may_slide=False)
    assert compat.has_plain_layers(sliding, may_slide=True)
    assert not compat.has_plain_layers(recurrent, may_slide=True)
    assert compat.can_crop(full)
    full.layers.append(transformers.cache_utils.StaticSlidingWindowLayer(9, sliding_window=4))
    assert not compat.can_crop(full)


def test_a_class_tells_that_it_takes_no_assistant():
    assert not compat.refuses_assistants(transformers.LlamaForCausalLM)
    assert compat.refuses_assistants(transformers.ParakeetForRNNT)
    marks_state = "self._is_stateful" in inspect.getsource(GenerationMixin)
    assert compat.refuses_assistants(transformers.MambaForCausalLM) == marks_state


@torch.no_grad()
def test_experts_are_found_and_their_routing_is_read():
    model = build(**MOE).eval()
    found = compat.expert_modules(model)
    assert list(found) == [f"model.layers.{n}.mlp.experts" for n in range(len(model.model.layers))]
    assert compat.expert_modules(build()) == {}

    block, calls, routed = model.model.layers[0].mlp, [], []
    block.gate.register_forward_hook(lambda _, __, output: routed.append(output[-1]))
    block.experts.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model(input_ids=ONE[:, :2])
    ((args, kwargs, output),) = calls
    assert compat.picked_experts(args, kwargs) == sorted(set(routed[0].flatten().tolist()))
    torch.testing.assert_close(compat.experts_without_copies(block.experts)(*args), output)

    layout = compat.experts_layout(block.experts)
    routing = Routing.of(args, kwargs)
    counts = Counter(routing.picks.flatten().tolist())
    torch.testing.assert_close(sum_experts(block.experts, layout, routing, counts, max), output)

    # The layer's own code takes one expert at a time, and has no product over all of them.
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compat.eager_experts(block.experts)(*args, **kwargs), output)
    assert not any("grouped" in event.name or "bmm" in event.name for event in profile.events())

    model.set_experts_implementation("batched_mm")
    assert compat.experts_without_copies(block.experts) is None


def test_the_entry_points_of_extensions_are_in_the_code_of_models():
    codes = (modeling_mamba, modeling_mamba2, modeling_rwkv)
    names = {name for code in codes for name, value in vars(code).items() if callable(value)}
    of_mamba_ssm = {"mamba_split_conv1d_scan_combined", "selective_scan_fn"}
    assert set(compat.EXTENSION_ENTRY_POINTS) - of_mamba_ssm <= names


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        (compat.SAMPLE, {}),
        (compat.SAMPLE, {"do_sample": True}),
        (compat.BEAM_SEARCH, {"num_beams": 2}),
        (compat.ASSISTED, {"prompt_lookup_num_tokens": 2}),
    ],
    ids=["greedy", "sampling", "beams", "assisted"],
)
def test_generate_hands_each_loop_what_it_has_prepared(hook, options):
    seen = []
    greedy(watching(build(), hook, seen), ONE, 3, **options)
    (call,) = seen
    decoding = compat.Decoding.of(*call)
    assert torch.equal(decoding.ids[:1], ONE)
    assert decoding.config.max_length == ONE.shape[1] + 3
    assert isinstance(decoding.processors, transformers.LogitsProcessorList)
    assert isinstance(decoding.stopping_criteria, transformers.StoppingCriteriaList)
    assert type(decoding.cache) is DynamicCache


def test_generate_asks_before_it_compiles():
    def compiles(model):
        compiled = []
        model.get_compiled_call = lambda *_, **__: compiled.append(0) or model.__call__
        anywhere = transformers.CompileConfig()
        anywhere._compile_all_devices = True
        greedy(model, ONE, cache_implementation="static", compile_config=anywhere)
        return bool(compiled)

    model = build()
    assert compiles(model)
    assert not compiles(overriding(model, compat.without_compiling(type(model))))


def test_the_prefill_is_given_the_config_of_its_loop():
    """`tests/gpu/test_apple.py` shows that posing as an assistant from there on saves a pass."""
    loops, prefills = [], []
    greedy(watching(watching(build(), compat.SAMPLE, loops), compat.PREFILL, prefills), ONE)
    config = compat.Decoding.of(*loops[0]).config
    ((args, kwargs),) = prefills
    assert any(each is config for each in (*args, *kwargs.values()))
    assert not compat.IS_ASSISTANT.require(config)


def test_logits_processors_are_made_without_generating():
    model = build()
    config = GenerationConfig(min_new_tokens=2, eos_token_id=2)
    (processor,) = compat.processor_maker(model, config)(input_ids_seq_length=3)
    for length, is_banned in ((4, True), (5, False)):
        assert processor(torch.ones(1, length), torch.zeros(1, 9))[0, 2].isinf() == is_banned
    with pytest.raises(ValueError, match="penalty"):
        compat.processor_maker(model, GenerationConfig(repetition_penalty=-1.0))()


def test_the_processors_that_keep_state():
    assert not compat.may_keep_state(transformers.TopKLogitsWarper(2))
    assert compat.may_keep_state(transformers.PrefixConstrainedLogitsProcessor(print, 1))
    assert compat.may_keep_state(lambda ids, scores: scores)


@pytest.mark.parametrize("by_lookup", [False, True])
def test_the_length_of_each_chain_can_be_set_and_its_fate_is_told(tiny, by_lookup):
    prompt, rounds = ONE.repeat(1, 2), []
    draft = None if by_lookup else reference(tiny)

    def steered(make_generator):
        def make(*args, **kwargs):
            generator = make_generator(*args, **kwargs)
            candidates = compat.Candidates.of(generator, by_lookup=by_lookup)
            candidates.watch(lambda: candidates.set_length(3), rounds.append, rounds.append)
            return generator

        return make

    def by_chains(_):
        def sample(model, *args, **kwargs):
            decoding = compat.Decoding.of(args, kwargs)
            decoding.config.prompt_lookup_num_tokens = 10 if by_lookup else None
            return compat.assisted_loop(model, decoding, draft)()

        return sample

    members = compat.override(GenerationMixin, compat.MAKE_GENERATOR, steered)
    members |= compat.override(GenerationMixin, compat.SAMPLE, by_chains)
    found = greedy(overriding(reference(tiny), members), prompt, 8)
    assert torch.equal(found, greedy(reference(tiny), prompt, 8))
    # A model that drafts for itself is always right, and a random one does not repeat its prompt.
    assert rounds[:2] == ([3, 0] if by_lookup else [3, 3])


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_peft_tells_its_change_to_experts(tmp_path):
    base = write_llama(tmp_path / "base", **MOE)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapter = write_adapter(base, tmp_path / "lora", **targets)
    model = peft.PeftModel.from_pretrained(reference(base), adapter)
    name, wrapper, weight = compat.adapted_parameters(model.get_base_model())[-1]
    assert name == "model.layers.0.mlp.experts"
    left, right, scaling = compat.delta_factors(wrapper)
    expected = weight + left @ right * scaling
    assert not torch.allclose(expected, weight)
    torch.testing.assert_close(model.merge_and_unload().get_submodule(name).down_proj, expected)


@pytest.mark.filterwarnings("ignore")
def test_the_names_under_which_peft_saves_whole_weights(tiny, tmp_path):
    targets = {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}
    saved = load_file(write_adapter(tiny, tmp_path, **targets) / "adapter_model.safetensors")
    whole = compat.whole_tensors(saved)
    assert {name: tensor.shape for name, tensor in whole.items()} == {
        "model.embed_tokens.weight": (320, 64),
        "lm_head.weight": (320, 64),
    }
    others = [name for name in saved if not any(saved[name] is each for each in whole.values())]
    assert all(compat.is_saved_copy(name) or "lora_" in name for name in others)
    assert set(map(compat.module_of_saved, saved)) == {"model.embed_tokens", "lm_head"}
    assert list(map(compat.usual_tensor_name, saved)) == list(saved)


def test_peft_does_not_upcast_a_marked_model_and_gives_it_plain_layers():
    model = overriding(build().bfloat16(), compat.NOT_TO_BE_UPCAST)
    tuned = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig())
    assert {each.dtype for each in tuned.parameters() if not each.requires_grad} == {torch.bfloat16}
    assert type(model.model.layers[0].self_attn.q_proj) is peft.tuners.lora.Linear
    assert list(compat.checkpoint_functions(model.train()))


def test_a_marked_model_saves_only_its_adapter(tmp_path):
    added, wrapped = build(), build()
    added.add_adapter(peft.LoraConfig())
    peft.get_peft_model(wrapped, peft.LoraConfig()).save_pretrained(tmp_path / "peft")
    assert compat.saves_its_adapter(added)
    assert not compat.saves_its_adapter(wrapped)
    compat.save_only_the_adapter(wrapped)
    wrapped.save_pretrained(tmp_path / "own")
    (found,), (expected,) = ((tmp_path / each).glob("*.safetensors") for each in ("own", "peft"))
    torch.testing.assert_close(load_file(found), load_file(expected))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fields", [{"target_modules": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5]}]
)
def test_peft_saves_the_embeddings_that_are_targeted(fields):
    tuned = peft.get_peft_model(build(), peft.LoraConfig(**fields))
    names = [name for name in tuned.state_dict() if ".layers." not in name]
    targeted = {name for name in names if compat.is_targeted_layer(name.removesuffix("weight"))}
    assert targeted == set(names) & peft.get_peft_model_state_dict(tuned).keys()
    assert bool(targeted) is ("target_modules" in fields)


def test_trainer_clears_the_gradients_of_a_prepared_model_before_its_first_step(tmp_path):
    def zero_grad(model):
        raise InterruptedError(compat.is_prepared_by_accelerate(model))

    model = overriding(build(), {"zero_grad": zero_grad})
    assert not compat.is_prepared_by_accelerate(model)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(InterruptedError, match="True"):  # A step would fail on this row.
        transformers.Trainer(model, arguments, train_dataset=[{}]).train()


def test_a_tensor_can_be_kept_from_the_broadcast(tmp_path):
    def keep(wrapper, *_):
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            compat.keep_from_broadcast(wrapper, {"bias"})

    class Untouchable(torch.Tensor):
        def detach(self):
            raise AssertionError("The broadcast has reached it.")

    layer = torch.nn.Linear(1, 1)
    layer.bias = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    layer.bias.__class__ = Untouchable
    with process_group(tmp_path):
        with torch.nn.modules.module.register_module_module_registration_hook(keep):
            torch.nn.parallel.DistributedDataParallel(layer)
        with pytest.raises(AssertionError, match="has reached it"):
            torch.nn.parallel.DistributedDataParallel(layer)
