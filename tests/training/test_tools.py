"""PEFT, Trainer and TRL train a streamed model as they train a loaded one."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

from layerfeed import LayerfeedError
from layerfeed.common.hooks import warn_once
from tests.models.loading.test_adapter import write_adapter
from tests.support.checkpoints import IDS, reference
from tests.support.distributed import process_group
from tests.support.trainers import (
    ADAPTER,
    TOOLS,
    USUAL_WARNINGS,
    Bases,
    adapted,
    assert_same,
    checkpointing,
    lora,
    recipes,
    sft_trainer,
    trained,
    trainer,
)

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)


@pytest.fixture(scope="module")
def bases(ram):
    return Bases(ram / "bases-for-tools")


@pytest.fixture
def compare(bases, stream, tmp_path):
    return partial(bases.compare, stream, tmp_path)


@pytest.mark.parametrize(
    ("tool", "kind", "host_memory"),
    [
        ("Trainer", "float32", "min"),
        ("Trainer", "int4", "auto"),
        ("Trainer", "mixture", "auto"),
        ("SFTTrainer", "bfloat16", "auto"),
        ("SFTTrainer", "nf4", "min"),
        ("SFTTrainer", "mixture", "min"),
        ("DPOTrainer", "float32", "auto"),
        ("DPOTrainer", "bfloat16", "min"),
        ("DPOTrainer", "int4", "min"),
    ],
)
def test_the_adapter_is_that_of_the_loaded_model(compare, tool, kind, host_memory):
    make, most_reads = TOOLS[tool]
    reads = compare(kind, lambda *given: trained(make(*given)), host_memory=host_memory)
    assert reads <= (1 if host_memory == "auto" else most_reads)


@pytest.mark.parametrize(("kind", "reentrant"), [("float32", False), ("mixture", True)])
def test_checkpointing_with_dropout_and_accumulation(compare, kind, reentrant):
    def train(model, folder):
        options = checkpointing(reentrant) | {"gradient_accumulation_steps": 2, "max_steps": 1}
        return trained(trainer(adapted(model, lora(lora_dropout=0.3)), folder, **options))

    compare(kind, train)


def test_autocast(compare):
    compare("nf4", lambda model, to: trained(trainer(adapted(model), to, bf16=True)), half=True)


def test_trls_defaults_over_a_sliced_head(compare):
    def train(model, folder):
        return trained(sft_trainer(model, folder, bf16=True))

    compare("float32", train, half=True, least_cap=40_000)


def test_evaluation_and_resuming(bases, stream, tmp_path):
    def run(model, folder, **resume):
        options = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
        model = adapted(model, lora(lora_dropout=0.3))
        tool = trainer(model, tmp_path / folder, eval_steps=1, **options)
        return trained(tool, **resume), tool.evaluate()["eval_loss"]

    base = bases["float32"]
    expected, loss = run(reference(base), "loaded")
    run(stream(base), "first")
    model = stream(base)
    before = recipes(model)
    found = run(model, "second", resume_from_checkpoint=tmp_path / "first" / "checkpoint-1")
    assert_same(found[0], expected)
    assert found[1] == pytest.approx(loss, rel=1e-4)
    assert recipes(model) == before


@pytest.mark.parametrize("kind", ["bfloat16", "nf4"])
def test_preparing_and_saving_read_nothing(bases, stream, tmp_path, kind):
    model = stream(bases[kind], dtype="bfloat16")
    before, read_at_first = recipes(model), model.feed.stats().bytes_read
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing
    tuned = adapted(model, lora(target_modules="all-linear"))
    assert type(model.model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear
    tuned.to(model.device).save_pretrained(tmp_path)
    assert model.feed.stats().bytes_read == read_at_first
    assert recipes(model) == before
    assert {each.dtype for each in load_file(tmp_path / ADAPTER).values()} == {torch.float32}
    tuned.train()(IDS, labels=IDS).loss.backward()
    assert all(each.grad is not None for each in tuned.parameters() if each.requires_grad)


def test_plain_peft_loads_the_adapter_which_names_no_secret(stream, server, tiny, tmp_path):
    model = stream(server.url.replace("//", "//me:hush@") + "?signature=hush")
    tool = sft_trainer(model, tmp_path / "lora", model.tokenizer, save_strategy="steps")
    trained(tool)
    files = [path for path in (tmp_path / "lora").rglob("*") if path.is_file()]
    assert {"README.md", "adapter_config.json"} <= {path.name for path in files}
    assert not [path.name for path in files if b"hush" in path.read_bytes()]
    loaded = peft.PeftModel.from_pretrained(reference(tiny), tmp_path / "lora")
    logits = loaded(IDS).logits
    torch.testing.assert_close(tool.model.eval()(IDS).logits, logits)
    assert not torch.allclose(reference(tiny)(IDS).logits, logits, atol=1e-3)


CAUSAL = {"task_type": "CAUSAL_LM"}
METHODS = {
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "embed_tokens", "norm"]),
    "trainable_tokens": lambda: lora(trainable_token_indices=list(range(3, 100))),
    "embedding_and_head": lambda: lora(target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "dora": lambda: lora(use_dora=True),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "loftq": lambda: lora(init_lora_weights="loftq", loftq_config=peft.LoftQConfig()),
    "ia3": lambda: peft.IA3Config(**CAUSAL),
    "prompt": lambda: peft.PromptTuningConfig(
        num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB", **CAUSAL
    ),
    "prefix": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL),
}


@pytest.mark.parametrize("method", METHODS)
def test_other_methods(compare, method):
    def train(model, folder):
        return trained(trainer(adapted(model, METHODS[method]()), folder, max_steps=1))

    compare("float32", train, edits=method in ("pissa", "loftq"))


def test_lora_on_a_mixtures_experts(compare):
    def train(model, folder):
        found = trained(trainer(adapted(model, lora(target_modules="all-linear")), folder))
        assert any(".experts." in name for name in found)
        return found

    compare("mixture", train)


def test_an_adapter_that_transformers_adds(compare):
    def train(model, folder):
        torch.manual_seed(0)
        model.add_adapter(lora())
        return trained(trainer(model, folder))

    compare("float32", train)


def test_an_adapter_that_was_opened_with_the_model(bases, stream, tmp_path):
    base = bases["float32"]
    adapter = write_adapter(base, tmp_path / "lora", target_modules=["q_proj"])
    loaded = peft.PeftModel.from_pretrained(reference(base), adapter, is_trainable=True)
    model = stream(base, adapter=adapter)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    expected = trained(trainer(loaded, tmp_path / "loaded"))
    assert_same(trained(trainer(model, tmp_path / "streamed")), expected)
    assert json.loads((tmp_path / "streamed" / "adapter_config.json").read_text())["r"] == 4


def test_an_adapter_is_not_saved_without_its_experts(bases, stream, tmp_path, caplog):
    warn_once.cache_clear()
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapter = write_adapter(bases["mixture"], tmp_path / "lora", **targets)
    model = stream(bases["mixture"], adapter=adapter)
    model.model.layers[0].self_attn.q_proj.lora_B.requires_grad_()
    with pytest.raises(LayerfeedError, match="cannot be saved"):
        trained(trainer(model, tmp_path / "out", max_steps=1))
    assert "will fail at its first checkpoint" in caplog.text


def test_a_trainer_with_nothing_to_train_stops_at_once_but_evaluates(bases, stream, tmp_path):
    model = stream(bases["float32"])
    tool = trainer(model, tmp_path, **checkpointing(False))
    with pytest.raises(LayerfeedError, match=r"nothing to train.*get_peft_model"):
        tool.train()
    assert model.feed.stats().bytes_read == 0
    assert tool.evaluate()["eval_loss"] > 0
    stream(bases["float32"]).train().zero_grad()  # As code for saliency maps does.


def test_a_merged_model_runs_and_says_how_to_save_it(stream, tiny, tmp_path):
    tuned = adapted(stream(tiny), lora(init_lora_weights=False))
    expected = tuned(IDS).logits
    merged = tuned.merge_and_unload()
    torch.testing.assert_close(merged(IDS).logits, expected)
    with pytest.raises(LayerfeedError, match=r"cannot be saved.*before any merge"):
        merged.save_pretrained(tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("change", ["merge", "pissa", "scale"])
def test_new_values_for_many_weights_get_a_warning(stream, tiny, monkeypatch, caplog, change):
    warn_once.cache_clear()
    model = stream(tiny)
    one_matrix = model.model.layers[0].self_attn.q_proj.weight.nbytes
    monkeypatch.setattr("layerfeed.weights.provider._MOST_HELD_IN_SILENCE", 2 * one_matrix)
    tuned = adapted(model, lora(init_lora_weights="pissa" if change == "pissa" else True))
    if change == "merge":
        tuned.merge_adapter()
    elif change == "scale":
        for layer in model.model.layers:
            layer.mlp.up_proj.weight.mul_(2)
    assert caplog.text.count("stay in memory beyond the budget") == (change != "scale")


def test_a_cast_that_leaves_the_weights_alone_reaches_the_adapter(bases, stream):
    model = stream(bases["bfloat16"])
    before = recipes(model)
    tuned = adapted(model)
    assert {each.dtype for each in tuned.parameters()} == {torch.float32, torch.bfloat16}
    with pytest.raises(LayerfeedError, match="cannot be moved or cast"):
        tuned.float()
    assert {each.dtype for each in tuned.bfloat16().parameters()} == {torch.bfloat16}
    assert recipes(model) == before


def test_processes_do_not_send_each_other_the_weights(stream, tiny, tmp_path):
    with process_group(tmp_path):
        model, loaded = stream(tiny), adapted(reference(tiny))
        wrapper = torch.nn.parallel.DistributedDataParallel(adapted(model))
        assert model.feed.stats().bytes_read == 0
        for each in (wrapper, loaded):
            each(IDS, labels=IDS).loss.backward()
    found, expected = ([p.grad for p in each.parameters()] for each in (wrapper, loaded))
    torch.testing.assert_close(found, expected)
