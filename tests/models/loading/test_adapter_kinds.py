"""Adapters for other tasks and of other methods, and those with careless metadata."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import layerfeed
from layerfeed import LayerfeedError
from tests.models.loading.test_model_kinds import llava
from tests.support.checkpoints import IDS, edit_json, edit_tensors, write_llama, write_model
from tests.support.hub_server import HubServer

pytestmark = pytest.mark.filterwarnings("ignore")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ENCODER = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2}


@torch.no_grad()
def train(model, folder, config=None, **fields):
    """Save an adapter with random weights, and give the first output of PEFT's own model."""
    torch.manual_seed(1)
    fields = {"r": 2, "target_modules": ["q_proj", "v_proj"]} | fields
    tuned = peft.get_peft_model(model, config or peft.LoraConfig(**fields)).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) * 0.1)
    tuned.save_pretrained(folder)
    return tuned(input_ids=IDS)[0]


def assert_gives(model, expected):
    torch.testing.assert_close(model(input_ids=IDS)[0], expected)


@pytest.fixture(scope="module")
def base(ram):
    return write_llama(ram / "adapted", num_hidden_layers=2)


@pytest.fixture(scope="module")
def trained(base, ram):
    return ram / "lora", train(AutoModelForCausalLM.from_pretrained(base), ram / "lora")


@pytest.fixture
def lora(trained, ram_path):
    return shutil.copytree(trained[0], ram_path / "lora")


@pytest.mark.parametrize(
    ("kind", "task", "labels"),
    [
        ("AutoModelForSequenceClassification", "SEQ_CLS", 1),
        ("AutoModelForTokenClassification", "TOKEN_CLS", 5),
        ("AutoModel", "FEATURE_EXTRACTION", 2),
    ],
)
def test_an_adapter_for_another_task_over_a_language_model(
    stream, base, ram_path, kind, task, labels
):
    loaded = getattr(transformers, kind).from_pretrained(base, num_labels=labels)
    expected = train(loaded, ram_path, task_type=task)
    for model in (stream(ram_path), stream(base, adapter=ram_path)):
        assert isinstance(model, type(loaded))
        assert_gives(model, expected)


def test_a_classifier_whatever_its_metadata_say(stream, base, ram_path):
    loaded = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    expected = train(loaded, ram_path, task_type="SEQ_CLS")
    named = layerfeed.AutoModelForSequenceClassification.from_pretrained(
        ram_path, id2label=dict(enumerate("abc")), device="cpu"
    )
    with named.feed:
        assert_gives(named, expected)
        assert named.config.id2label[2] == "c"
    assert layerfeed.plan(ram_path, device="cpu").model_class == type(loaded).__name__
    with pytest.raises(LayerfeedError, match=r"score.weight has the shape \[3, 64\].*num_labels"):
        stream(ram_path, num_labels=2)
    for task in ("SEQ_CLS", "CAUSAL_LM", None):
        edit_json(ram_path / CONFIG, task_type=task, modules_to_save=None)
        assert_gives(stream(ram_path), expected)


def test_a_reward_model_with_a_new_padding_token(stream, base, ram_path):
    loaded = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    loaded.resize_token_embeddings(321, mean_resizing=False)
    expected = train(loaded, ram_path, task_type="SEQ_CLS")
    model = stream(ram_path)
    assert_gives(model, expected)
    new = torch.tensor([320])
    assert torch.equal(model.model.embed_tokens(new), loaded.model.embed_tokens(new))


@pytest.mark.parametrize(
    ("stored", "tuned", "task"),
    [
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS"),
        ("BertForSequenceClassification", "BertForTokenClassification", "TOKEN_CLS"),
        ("BertForPreTraining", "BertForTokenClassification", None),
        ("BertModel", "BertForQuestionAnswering", "QUESTION_ANS"),
    ],
)
def test_a_new_head_on_an_encoder(stream, ram_path, stored, tuned, task):
    kind = getattr(transformers, stored)
    base = write_model(kind(kind.config_class(**ENCODER)), ram_path / "base")
    loaded = getattr(transformers, tuned).from_pretrained(
        base, num_labels=2 if task == "QUESTION_ANS" else 7, ignore_mismatched_sizes=True
    )
    fields = {"target_modules": ["query", "dense"], "modules_to_save": ["classifier"]}
    expected = train(loaded, ram_path / "lora", task_type=task, **fields)
    assert_gives(stream(ram_path / "lora"), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=2, target_modules=["q_proj"]),
        peft.LoKrConfig(r=2, target_modules=["q_proj"]),
        peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, target_modules=["q_proj"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[5, 9]),
    ],
    ids=lambda config: type(config).__name__,
)
def test_other_methods(stream, base, ram_path, config):
    expected = train(AutoModelForCausalLM.from_pretrained(base), ram_path, config)
    assert not torch.allclose(stream(base)(IDS).logits, expected, atol=1e-4)
    assert_gives(stream(ram_path), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8]),
    ],
    ids=lambda config: type(config).__name__,
)
def test_the_cure_for_an_adapter_that_cannot_be_merged(stream, base, ram_path, config):
    expected = train(AutoModelForCausalLM.from_pretrained(base), ram_path, config)
    with pytest.raises(LayerfeedError, match=r"peft\.PeftModel\.from_pretrained\(model"):
        stream(ram_path)
    assert_gives(peft.PeftModel.from_pretrained(stream(base), ram_path), expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"task_type": "SEQ_CLS", "modules_to_save": ["classifier", "score"]},
        {"task_type": "FEATURE_EXTRACTION", "auto_mapping": {"base_model_class": "LlamaModel"}},
        {"task_type": "text-generation", "peft_type": "lora", "auto_mapping": "?"},
        {"init_lora_weights": None, "modules_to_save": [], "a_later_field": 1},
        {"init_lora_weights": "Gaussian", "inference_mode": False, "lora_dropout": None},
    ],
    ids=str,
)
def test_metadata_that_change_nothing(stream, trained, lora, fields):
    edit_json(lora / CONFIG, **fields)
    assert_gives(stream(lora), trained[1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": "2"}, "\"r\" in .* is '2'"),
        ({"lora_alpha": None}, '"lora_alpha" in .* is None'),
        ({"peft_type": "QLORA"}, 'set it to "LORA"'),
    ],
)
def test_a_field_that_cannot_be_guessed_is_named(stream, lora, fields, message):
    edit_json(lora / CONFIG, **fields)
    with pytest.raises(LayerfeedError, match=message):
        stream(lora)


def test_the_older_names_of_a_vision_model_do_not_call_for_its_backbone(stream, ram_path):
    loaded = llava(ram_path / "base")[0]
    train(loaded, ram_path, target_modules=["linear_1"])
    old, new = "model.model.multi_modal", "model.multi_modal"
    edit_tensors(ram_path / WEIGHTS, lambda ts: {k.replace(old, new): v for k, v in ts.items()})
    model = stream(ram_path)
    assert isinstance(model, type(loaded))
    features = torch.randn(3, 64)
    found, expected = (each.model.multi_modal_projector(features) for each in (model, loaded))
    torch.testing.assert_close(found, expected)


def test_targets_that_were_never_trained(stream, trained, lora, caplog):
    edit_json(lora / CONFIG, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    assert_gives(stream(lora), trained[1])
    assert "no weights for model.layers.0.self_attn.k_proj (2 in all)" in caplog.text
    edit_tensors(lora / WEIGHTS, lambda _: {})
    with pytest.raises(LayerfeedError, match="The adapter lacks"):
        stream(lora)


@pytest.mark.parametrize(
    ("old", "new"),
    [(".weight", ".default.weight"), ("base_model.model.", ""), ("base_", "_orig_mod.base_")],
)
def test_tensors_saved_from_a_raw_state_dict(stream, trained, lora, old, new):
    edit_tensors(lora / WEIGHTS, lambda ts: {k.replace(old, new): v for k, v in ts.items()})
    assert_gives(stream(lora), trained[1])


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (AutoModelForCausalLM, {"modules_to_save": ["lm_head"]}),
        (AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}),
    ],
)
def test_whole_modules_in_a_raw_state_dict(stream, base, ram_path, kind, fields):
    loaded = kind.from_pretrained(base)
    expected = train(loaded, ram_path, **fields)
    raw = {name: value for name, value in loaded.state_dict().items() if ".default." in name}
    edit_tensors(ram_path / WEIGHTS, lambda _: raw)
    assert_gives(stream(ram_path), expected)
    edit_json(ram_path / CONFIG, modules_to_save=None)
    assert_gives(stream(ram_path), expected)


def test_a_head_that_peft_has_no_task_for_keeps_its_class(stream, ram_path):
    kind = transformers.BertForMultipleChoice
    base = write_model(kind(kind.config_class(**ENCODER)), ram_path / "base")
    tuned = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(task_type="SEQ_CLS"))
    tuned.eval().save_pretrained(ram_path / "lora")
    found = stream(ram_path / "lora")(input_ids=IDS[None]).logits
    torch.testing.assert_close(found, tuned(input_ids=IDS[None]).logits)


def test_a_revision_that_is_the_trainers_name(stream, base, trained, lora, hub_cache, caplog):
    with HubServer(base) as hub:
        edit_json(lora / CONFIG, base_model_name_or_path="org/model", revision="unsloth")
        assert_gives(stream(lora, **hub.options), trained[1])
        assert "the adapter's 'unsloth' does not open" in caplog.text
        edit_json(lora / CONFIG, revision="2" * 40)
        with pytest.raises(LayerfeedError, match="does not open"):
            stream(lora, **hub.options)


def test_a_trainers_output_folder(stream, base, trained, lora):
    output = lora.parent
    shutil.copytree(lora, output / "checkpoint-90")
    lora.rename(output / "checkpoint-100")
    with pytest.raises(LayerfeedError, match="subfolder='checkpoint-100'"):
        stream(output)
    with pytest.raises(LayerfeedError, match=r'adapter_kwargs=\{"subfolder": "checkpoint-100"'):
        stream(base, adapter=output)
    keywords = {"subfolder": "checkpoint-100"}
    assert_gives(stream(output, **keywords), trained[1])
    assert_gives(stream(output, adapter_kwargs=keywords), trained[1])
    assert_gives(stream(base, adapter=output, adapter_kwargs=keywords), trained[1])


def test_an_adapter_of_mlx(stream, base, tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 8}}))
    with pytest.raises(LayerfeedError, match=r"MLX.*mlx_lm\.fuse"):
        stream(base, adapter=tmp_path)
