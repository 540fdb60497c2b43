"""LoRA adapters, against PEFT."""

import shutil
import sys

import peft
import pytest
import torch
import transformers

from layerfeed import LayerfeedError, plan
from layerfeed.cli.main import main
from layerfeed.storage.location import Location
from tests.support.checkpoints import (
    IDS,
    bytes_per_pass,
    edit_json,
    edit_tensors,
    greedy,
    reference,
    reference_logits,
    write_llama,
    write_tokenizer,
)
from tests.support.file_server import FileServer
from tests.support.mixtures import EXPERT, write_predictable
from tests.support.quantized import MOE, bnb_reference, write_bnb, write_gptq

pytestmark = pytest.mark.filterwarnings("ignore")


@torch.no_grad()
def write_adapter(base, folder, load=reference, safe=True, **fields):
    torch.manual_seed(1)
    fields = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "lora_dropout": 0} | fields
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **fields))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder, safe_serialization=safe)
    return folder


@torch.no_grad()
def check(model, base, adapter, load=reference, **tolerance):
    loaded = peft.PeftModel.from_pretrained(load(base), adapter)
    logits = loaded(input_ids=IDS).logits
    assert not torch.allclose(logits, load(base)(input_ids=IDS).logits, atol=0.05)
    for _ in range(2):
        torch.testing.assert_close(model(input_ids=IDS).logits, logits, **tolerance)
    assert torch.equal(greedy(model), greedy(loaded))


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    return write_adapter(tiny, tmp_path_factory.mktemp("lora"))


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_dropout": 0.5},
        {"use_rslora": True, "rank_pattern": {"q_proj": 8}, "alpha_pattern": {"up_proj": 3}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {
            "modules_to_save": ["lm_head", "norm"],
            "layers_to_transform": [1],
            "target_modules": ["q_proj"],
        },
        {"safe": False},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_matches_peft(stream, tiny, tmp_path, fields):
    adapter = write_adapter(tiny, tmp_path, **fields)
    model = stream(tiny, adapter=adapter, exact=True)
    assert isinstance(model, transformers.LlamaForCausalLM)
    check(model, tiny, adapter, rtol=0, atol=0)
    for budget in ("min", "auto"):
        check(stream(tiny, adapter=adapter, host_memory=budget), tiny, adapter)


def test_trained_biases(stream, tmp_path):
    base = write_llama(tmp_path / "base", attention_bias=True)
    adapter = write_adapter(base, tmp_path / "lora", bias="all")
    check(stream(base, adapter=adapter), base, adapter)


def test_transposed_layers(stream, tmp_path):
    base = write_llama(tmp_path / "base", kind="gpt2")
    adapter = write_adapter(base, tmp_path / "lora", target_modules=["c_attn", "c_proj"])
    check(stream(base, adapter=adapter), base, adapter)


@pytest.mark.parametrize("parameters", [None, ["experts.gate_up_proj", "experts.down_proj"]])
def test_a_mixture_of_experts(stream, tmp_path, parameters):
    base = write_llama(tmp_path / "base", **MOE)
    fields = {"target_modules": ["q_proj", "v_proj"], "target_parameters": parameters}
    adapter = write_adapter(base, tmp_path / "lora", **fields)
    for budget in ("min", "auto"):
        check(stream(base, adapter=adapter, host_memory=budget), base, adapter, rtol=0, atol=1e-4)
    assert bytes_per_pass(stream(base, adapter=adapter)) < 1.02 * bytes_per_pass(stream(base))


def test_quantized_experts(stream, tmp_path):
    base, plain = write_gptq(tmp_path, MOE), tmp_path / "plain"
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapter = write_adapter(
        plain, tmp_path / "lora", target_modules=[], target_parameters=parameters
    )
    check(stream(base, adapter=adapter, dtype="float32"), plain, adapter, rtol=0, atol=1e-4)


def test_an_adapter_that_saves_the_routers(stream, tmp_path):
    """PEFT copies them, with the hooks that guessing has put there."""
    base = write_predictable(tmp_path / "base")
    adapter = write_adapter(
        base, tmp_path / "lora", target_modules=["q_proj"], modules_to_save=["gate"]
    )
    model = stream(base, adapter=adapter, host_memory=30 * EXPERT)
    assert "measuring" in model.feed.stats().guessing
    expected = peft.PeftModel.from_pretrained(reference(base), adapter)(input_ids=IDS).logits
    assert not torch.allclose(expected, reference(base)(input_ids=IDS).logits, atol=1e-3)
    torch.testing.assert_close(model(input_ids=IDS).logits, expected, rtol=0, atol=2e-5)


def test_an_adapter_that_adds_tokens(stream, tiny, tmp_path):
    def resized(base):
        model = reference(base)
        model.resize_token_embeddings(328, mean_resizing=False)
        return model

    adapter = write_adapter(tiny, tmp_path, resized, modules_to_save=["embed_tokens", "lm_head"])
    check(stream(tiny, adapter=adapter), tiny, adapter, resized)


def test_an_adapter_that_keeps_tables_tied(stream, tmp_path):
    base = write_llama(tmp_path / "base", tie_word_embeddings=True)
    fields = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    adapter = write_adapter(base, tmp_path / "lora", **fields)
    check(stream(base, adapter=adapter), base, adapter)


@pytest.mark.parametrize("options", [{"load_in_4bit": True}, {"load_in_8bit": True}], ids=str)
def test_over_a_quantized_base(stream, tmp_path, options):
    base = write_bnb(tmp_path, dtype=torch.float32, **options)
    adapter = write_adapter(base, tmp_path / "lora", bnb_reference)
    check(stream(base, adapter=adapter, exact=True), base, adapter, bnb_reference)


def test_from_other_stores(stream, tiny, lora, s3):
    with FileServer(lora) as server:
        check(stream(s3.upload(tiny), adapter=server.url), tiny, lora)
    model = stream(tiny, adapter=s3.upload(lora))
    check(model, tiny, lora)


def test_a_source_with_only_an_adapter(stream, tiny, lora, tmp_path, capsys):
    check(stream(lora), tiny, lora)
    assert "[bot]" in stream(lora).tokenizer.chat_template
    assert plan(lora, device="cpu").model_class == "LlamaForCausalLM"
    own = shutil.copytree(lora, tmp_path / "own")
    write_tokenizer(own)
    (own / "chat_template.jinja").write_text("{{ messages[0].content }}[tuned]")
    assert "[tuned]" in stream(own).tokenizer.chat_template
    assert main(["generate", str(lora), "hello", "-n", "4"]) == 0
    text = capsys.readouterr().out
    assert main(["generate", str(tiny), "hello", "-n", "4", "--adapter", str(lora)]) == 0
    assert capsys.readouterr().out == text


def test_an_adapter_saved_beside_its_base(stream, tiny, copy, lora):
    shutil.copytree(lora, copy, dirs_exist_ok=True)
    check(stream(copy), tiny, lora)
    with pytest.raises(LayerfeedError, match="holds an adapter"):
        stream(copy, adapter=lora)


def test_the_base_and_the_seed_are_left_alone(stream, tiny, lora):
    torch.manual_seed(3)
    state = torch.get_rng_state()
    stream(tiny, adapter=lora)(input_ids=IDS)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(stream(tiny)(input_ids=IDS).logits, reference_logits(tiny))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 8}, "does not fit the model.*size mismatch"),
        ({"target_modules": "(q"}, "does not fit the model.*adapter_config"),
        ({"target_modules": ["nothing"]}, "does not fit the model"),
        ({"target_modules": ["q_proj"]}, "has no place in the model for"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING.*PeftModel.from_pretrained"),
        ({"init_lora_weights": "pissa"}, "pissa.*Merge it"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "adapter for /no/such/base.*adapter="),
    ],
)
def test_an_adapter_that_cannot_be_applied(stream, lora, tmp_path, fields, message):
    adapter = shutil.copytree(lora, tmp_path / "lora")
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(LayerfeedError, match=message):
        stream(adapter)


def test_what_is_missing_is_named(stream, tiny, lora, tmp_path, monkeypatch):
    with pytest.raises(LayerfeedError, match="has no adapter_config"):
        stream(tiny, adapter=tiny)
    adapter = shutil.copytree(lora, tmp_path / "lora")
    edit_tensors(adapter / "adapter_model.safetensors", lambda t: dict(list(t.items())[1:]))
    with pytest.raises(LayerfeedError, match=r"lacks .*lora_A"):
        stream(tiny, adapter=adapter)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(LayerfeedError, match="pip install peft"):
        stream(tiny, adapter=lora)


@pytest.mark.parametrize(
    ("main_source", "other", "shared"),
    [
        ("s3://a/b", "s3://c/d", True),
        ("s3a://a/b", "s3://c/d", True),
        ("gs://a/b", "gcs://c/d", True),
        ("abfss://a/b", "az://c/d", True),
        ("gs://a/b", "az://c/d", False),
        ("org/name", "s3://c/d", True),
        ("https://one.invalid/a", "https://one.invalid/b", True),
        ("https://one.invalid/a", "https://two.invalid/a", False),
        ("s3://a/b", "https://one.invalid/a", False),
    ],
)
def test_credentials_stay_with_their_service(main_source, other, shared):
    location = Location(main_source, storage_options={"secret": "x"})
    assert bool(location.beside(other).storage_options) is shared
