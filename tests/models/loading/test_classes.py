"""Which class a checkpoint opens as."""

import shutil
import sys

import pytest
import torch
import transformers

import layerfeed
from layerfeed import LayerfeedError
from tests.models.loading.test_adapter_kinds import ENCODER
from tests.models.loading.test_checkpoints import read_index
from tests.models.loading.test_model_kinds import T5, llava, mllama, write
from tests.support.checkpoints import IDS, TINY, edit_json, edit_tensors, greedy, reference

LLAMA = transformers.LlamaConfig(**TINY | {"num_hidden_layers": 1})


def assert_same(model, loaded, **inputs):
    assert isinstance(model, type(loaded))
    inputs = inputs or {"input_ids": IDS}
    with model.feed, torch.no_grad():
        torch.testing.assert_close(model(**inputs)[0], loaded(**inputs)[0])


def assert_opens_as_in_transformers(kind, folder, **inputs):
    model = getattr(layerfeed, kind).from_pretrained(folder, device="cpu", host_memory="min")
    assert_same(model, getattr(transformers, kind).from_pretrained(folder), **inputs)


@pytest.mark.parametrize(
    "task", ["MaskedLM", "QuestionAnswering", "SequenceClassification", "TokenClassification"]
)
def test_an_auto_class_overrules_the_config(ram_path, task):
    write(getattr(transformers, f"BertFor{task}"), transformers.BertConfig(**ENCODER), ram_path)
    edit_json(ram_path / "config.json", architectures=["BertModel"])
    assert_opens_as_in_transformers(f"AutoModelFor{task}", ram_path)


def test_the_auto_classes_that_generate(ram_path):
    _, inputs, _ = llava(ram_path / "llava")
    for kind in ("AutoModelForImageTextToText", "AutoModelForMultimodalLM"):
        assert_opens_as_in_transformers(kind, ram_path / "llava", **inputs)
    mllama(ram_path / "mllama")  # Its causal class is the language model alone.
    assert_opens_as_in_transformers("AutoModelForCausalLM", ram_path / "mllama")
    write(transformers.T5ForConditionalGeneration, transformers.T5Config(**T5), ram_path / "t5")
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS}
    assert_opens_as_in_transformers("AutoModelForSeq2SeqLM", ram_path / "t5", **inputs)


def test_the_auto_class_for_speech(ram_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    fields = {f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes}
    fields |= {"d_model": 16, "max_source_positions": 4, "vocab_size": 64, "pad_token_id": 0}
    config = transformers.WhisperConfig(**fields)
    write(transformers.WhisperForConditionalGeneration, config, ram_path)
    inputs = {"input_features": torch.randn(2, 80, 8), "decoder_input_ids": IDS}
    assert_opens_as_in_transformers("AutoModelForSpeechSeq2Seq", ram_path, **inputs)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("AutoModelForSequenceClassification", r"needs score\.weight.*would be random"),
        ("AutoModelForSeq2SeqLM", "no class for the model type 'llama'. Use AutoModel"),
    ],
)
def test_an_auto_class_that_the_checkpoint_is_not_for(tiny, kind, message):
    with pytest.raises(LayerfeedError, match=message):
        getattr(layerfeed, kind).from_pretrained(tiny, device="cpu")


@pytest.mark.parametrize(
    ("saved", "config", "named"),
    [
        ("LlamaModel", LLAMA, ["LlamaForCausalLM"]),
        ("LlamaModel", LLAMA, None),
        ("LlamaForSequenceClassification", LLAMA, ["LlamaForCausalLM"]),
        ("MPNetModel", transformers.MPNetConfig(**ENCODER), ["MPNetForMaskedLM"]),
    ],
    ids=["embedding", "unnamed", "reward", "encoder"],
)
def test_the_tensors_call_for_another_class(stream, ram_path, caplog, saved, config, named):
    loaded = write(getattr(transformers, saved), config, ram_path)
    edit_json(ram_path / "config.json", architectures=named)
    assert_same(stream(ram_path), loaded)
    assert f"so it opens as {saved}" in caplog.text
    with pytest.raises(LayerfeedError):
        layerfeed.AutoModelForCausalLM.from_pretrained(ram_path, device="cpu")
    caplog.clear()
    (ram_path / "modules.json").write_text("[]")
    assert isinstance(stream(ram_path), type(loaded))
    assert "opens as" not in caplog.text


def test_a_reward_model_that_kept_the_config_of_its_language_model(stream, ram_path):
    config = transformers.LlamaConfig(**LLAMA.to_diff_dict(), num_labels=1)
    loaded = write(transformers.LlamaForSequenceClassification, config, ram_path)
    LLAMA.save_pretrained(ram_path)
    edit_json(ram_path / "config.json", architectures=["LlamaForCausalLM"])
    assert_same(stream(ram_path), loaded)
    with pytest.raises(LayerfeedError, match=r"score\.weight differs"):
        stream(ram_path, num_labels=3)


def test_fields_that_were_typed_by_hand(stream, copy):
    edit_json(copy / "config.json", architectures="LlamaModel")
    assert isinstance(stream(copy), transformers.LlamaModel)
    edit_json(copy / "config.json", hidden_act="SiLU")
    with pytest.raises(LayerfeedError, match="'SiLU' of \"hidden_act\""):
        stream(copy)
    edit_json(copy / "config.json", model_type="LLaMA")
    with pytest.raises(LayerfeedError, match='Write it as "llama"'):
        stream(copy)


def test_a_head_that_the_index_names_is_not_given_up(stream, copy):
    shard = copy / read_index(copy)["lm_head.weight"]
    edit_tensors(shard, lambda ts: {k: v for k, v in ts.items() if k != "lm_head.weight"})
    with pytest.raises(LayerfeedError, match=r"needs lm_head\.weight.*download it again"):
        stream(copy)


def test_an_encoder_without_its_pooler(stream, ram_path):
    loaded = transformers.BertModel(transformers.BertConfig(**ENCODER), add_pooling_layer=False)
    loaded.eval().save_pretrained(ram_path)
    assert_same(stream(ram_path), loaded)
    assert_same(stream(ram_path, add_pooling_layer=False), loaded)


def test_asking_for_the_backbone(stream, tiny, caplog):
    for names in (["LlamaModel"], "LlamaModel"):
        assert_same(stream(tiny, architectures=names), transformers.AutoModel.from_pretrained(tiny))
    assert "despite" not in caplog.text
    stream(tiny, architectures=["LLamaModel"])
    assert "opens as LlamaForCausalLM, despite architectures=['LLamaModel']" in caplog.text


def test_the_repositorys_code_for_an_auto_class(tiny, ram_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(ram_path / "m"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = shutil.copytree(tiny, ram_path / "model")
    (folder / "old.py").write_text(
        "import torch\n"
        "from transformers import LlamaForCausalLM, LlamaModel, LlamaPreTrainedModel\n"
        "class Backbone(LlamaModel): pass\n"
        "class Old(LlamaPreTrainedModel):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model = LlamaModel(config)\n"
        "        self.lm_head = torch.nn.Linear(64, 320, bias=False)\n"
        "        self.post_init()\n"
        "    forward = LlamaForCausalLM.forward\n"
        "    prepare_inputs_for_generation = LlamaForCausalLM.prepare_inputs_for_generation\n"
    )
    auto_map = {"AutoModel": "old.Backbone", "AutoModelForCausalLM": "old.Old"}
    edit_json(folder / "config.json", auto_map=auto_map, architectures=["Backbone"])
    for trust, name in ((False, "LlamaForCausalLM"), (True, "Old")):
        model = layerfeed.AutoModelForCausalLM.from_pretrained(
            folder, device="cpu", trust_remote_code=trust
        )
        with model.feed:
            assert type(model).__name__ == name
            assert torch.equal(greedy(model), greedy(reference(tiny)))
