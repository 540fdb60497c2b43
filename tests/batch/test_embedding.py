"""`embed` against sentence-transformers."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import layerfeed
from layerfeed import LayerfeedError, embed
from layerfeed.batch.embedding import embed_within
from layerfeed.batch.memory.estimate import MemoryEstimate
from tests.support.checkpoints import edit_json, write_llama
from tests.support.file_server import FileServer
from tests.support.hub_server import HubServer
from tests.support.sentences import (
    OLD_FLAGS,
    TEXTS,
    WIDTH,
    assert_as_library,
    library,
    write_backbone,
    write_json,
    write_old_files,
)

SETTINGS = "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def backbones(ram):
    return {
        "encoder": write_backbone(ram / "sentence-encoder"),
        "decoder": write_backbone(ram / "sentence-decoder", "llama", "AutoModelForCausalLM"),
    }


@pytest.fixture
def encoder(backbones, ram_path):
    return shutil.copytree(backbones["encoder"], ram_path / "encoder")


@pytest.fixture
def decoder(backbones, ram_path):
    return shutil.copytree(backbones["decoder"], ram_path / "decoder")


@pytest.fixture
def full(encoder):
    """It needs every kind of file."""
    write_old_files(encoder, ["cls"], ["Dense", "Normalize"], do_lower_case=True)
    write_json(encoder / SETTINGS, {"prompts": {"ask": "Q: "}, "default_prompt_name": "ask"})
    return encoder


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
@pytest.mark.parametrize("modes", [*([mode] for mode in OLD_FLAGS), ["lasttoken", "max"]], ids=str)
def test_each_pooling_mode(stream, request, kind, modes):
    folder = write_old_files(request.getfixturevalue(kind), modes)
    model = stream(folder)
    assert_as_library(embed(model, TEXTS), folder)
    assert model.feed.stats().passes == 1


def test_prompt_case_dense_and_normalising(stream, full):
    model = stream(full)
    assert_as_library(embed(model, TEXTS), full)
    assert model.tokenizer("A").input_ids != model.tokenizer("a").input_ids
    assert embed(model, []).shape == (0, 24)


def test_the_files_that_the_library_writes_today(stream, encoder, ram_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    saved = SentenceTransformer(
        modules=[
            modules.Transformer(str(encoder), max_seq_length=40),
            modules.Pooling(WIDTH, tuple(reversed(OLD_FLAGS)), include_prompt=False),
            modules.Dropout(),
            modules.Dense(6 * WIDTH, 32, activation_function=torch.nn.GELU(), use_residual=True),
            modules.LayerNorm(32),
            modules.Dense(32, 32, bias=False, activation_function=None, use_residual=True),
            modules.Normalize(),
        ],
        prompts={"query": "query: "},
        default_prompt_name="query",
        truncate_dim=20,
        device="cpu",
    )
    saved.save(str(ram_path / "saved"), create_model_card=False)
    vectors = embed(stream(ram_path / "saved"), TEXTS)
    assert vectors.shape == (len(TEXTS), 20)
    assert_as_library(vectors, ram_path / "saved")


@pytest.mark.parametrize(
    ("kind", "auto_class", "fields"),
    [
        ("bert", "AutoModelForMaskedLM", {}),
        ("mpnet", "AutoModel", {"pad_token_id": 1, "max_position_embeddings": 300}),
        ("llama", "AutoModelForCausalLM", {}),
        ("llama", "AutoModelForCausalLM", {"is_causal": False}),
        ("llama4_text", "AutoModelForCausalLM", {"head_dim": 16, "intermediate_size_mlp": 64}),
        ("t5", "AutoModelForSeq2SeqLM", {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 1}),
        ("bart", "AutoModel", {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1}),
    ],
)
def test_without_the_files_it_does_as_the_library_does(stream, ram_path, kind, auto_class, fields):
    folder = write_backbone(ram_path, kind, auto_class, **fields)
    assert_as_library(embed(stream(folder), TEXTS), folder)


def test_a_chat_template_is_used_only_where_the_library_uses_it(stream, decoder, ram_path):
    (decoder / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[bot]{% endif %}"
    )
    assert_as_library(embed(stream(decoder), TEXTS), decoder)

    saved = library(decoder, prompts={"query": "Embed it."}, default_prompt_name="query")
    saved[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    saved.save(str(ram_path / "saved"), create_model_card=False)
    assert_as_library(embed(stream(ram_path / "saved"), TEXTS), ram_path / "saved")

    write_old_files(decoder, ["lasttoken"])
    assert_as_library(embed(stream(decoder), TEXTS), decoder)


def test_the_language_head_is_neither_computed_nor_read(stream, ram_path):
    model = stream(write_llama(ram_path, vocab_size=40_000))
    model.lm_head.register_forward_pre_hook(lambda *_: pytest.fail("The head ran."))
    embed(model, [[5, 6, 7]])
    before = model.feed.stats().bytes_read
    for _ in range(4):
        embed(model, [[5, 6, 7], [8, 9]])
    assert model.feed.stats().bytes_read - before < model.lm_head.weight.nbytes / 2


def test_a_text_that_does_not_fit_goes_in_chunks(stream, ram_path):
    folder = write_backbone(ram_path, "llama", max_position_embeddings=512)
    write_old_files(folder, ["weightedmean"], max_seq_length=512)
    model = stream(folder)
    memory = MemoryEstimate.of(model)
    room = dataclasses.replace(memory.room, waiting=400_000, working=400_000)
    texts = ["many words " * 30]
    vectors = embed_within(model, texts, dataclasses.replace(memory, room=room))
    assert model.feed.stats().passes > 1
    assert_as_library(vectors, folder, texts)


def test_token_ids_are_taken_as_they_are_and_the_result_is_float32(stream, full):
    model = stream(full, dtype="bfloat16")
    ids = model.tokenizer("q: one").input_ids
    vectors = embed(model, iter(["One", ids, torch.tensor(ids)]))
    assert vectors.dtype == torch.float32
    torch.testing.assert_close(vectors, vectors[:1].expand(3, -1))


@pytest.mark.parametrize("is_listed", [True, False])
def test_copies_carry_the_files(stream, full, tmp_path, is_listed):
    expected = embed(stream(full), TEXTS)
    with FileServer(full) as server:
        source = full if is_listed else server.url
        assert torch.equal(embed(stream(source), TEXTS), expected)
        layerfeed.pack(source, tmp_path / "packed")
        layerfeed.quantize(source, tmp_path / "int8", format="int8")
    assert torch.equal(embed(stream(tmp_path / "packed"), TEXTS), expected)
    torch.testing.assert_close(embed(stream(tmp_path / "int8"), TEXTS), expected, atol=0.02, rtol=0)


def test_a_copy_that_was_packed_without_dense_weights_is_still_checked(full, tmp_path, caplog):
    weights = full / "2_Dense/model.safetensors"
    shutil.move(weights, tmp_path / "aside")
    layerfeed.pack(full, tmp_path / "packed")
    shutil.move(tmp_path / "aside", weights)
    layerfeed.pack(full, tmp_path / "packed")
    assert "was packed without 2_Dense/model.safetensors" in caplog.text


def test_the_disk_cache_embeds_offline(stream, full, tmp_path, hub_cache):
    with HubServer(full) as hub:
        options = {"disk_cache": "20MB", "cache_dir": tmp_path / "cache", **hub.options}
        online = stream("org/model", **options)
        online(input_ids=torch.tensor([[5, 6]]))
        online.feed.close()
    offline = stream("org/model", local_files_only=True, **options)
    assert_as_library(embed(offline, TEXTS), full)


def test_an_adapter_brings_its_own_pooling(stream, encoder, ram_path):
    import peft

    write_old_files(encoder, ["mean"])
    trained = library(encoder)
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    trained.add_adapter(config)
    trained[1].pooling_mode = "max"
    trained.save(str(ram_path / "adapter"), create_model_card=False)
    vectors = embed(stream(encoder, adapter=ram_path / "adapter"), TEXTS)
    torch.testing.assert_close(vectors, trained.encode(TEXTS, convert_to_tensor=True))


def set_type(folder, number, kind):
    modules = json.loads((folder / "modules.json").read_text())
    modules[number]["type"] = kind
    write_json(folder / "modules.json", modules)


def pickle_dense(folder):
    path = folder / "2_Dense/model.safetensors"
    torch.save(load_file(path), folder / "2_Dense/pytorch_model.bin")
    path.unlink()


def edit(name, **fields):
    return lambda folder: edit_json(folder / name, **fields)


FAULTS = {
    "the module 'custom_st.Pooling'": lambda f: set_type(f, 1, "custom_st.Pooling"),
    "the modules .*'CNN'": lambda f: set_type(f, 1, "sentence_transformers.models.CNN"),
    "a Router module": lambda f: set_type(f, 3, "sentence_transformers.models.Router"),
    "pickled weights are never read": pickle_dense,
    "lacks 1_Pooling/config.json": lambda f: shutil.rmtree(f / "1_Pooling"),
    "modules.json cannot be used": lambda f: (f / "modules.json").write_text("[{"),
    "model.safetensors cannot be used": lambda f: (f / "2_Dense/model.safetensors").write_text("x"),
    "the activation 'mine.Tanh'": edit("2_Dense/config.json", activation_function="mine.Tanh"),
    "no linear.weight of the shape": edit("2_Dense/config.json", out_features=7),
    "the pooling mode 'median'": edit("1_Pooling/config.json", pooling_mode="median"),
    "no prompt named 'other'": edit(SETTINGS, default_prompt_name="other"),
    "model_type='SparseEncoder'": edit(SETTINGS, model_type="SparseEncoder"),
    "max_seq_length is 'long'": edit("sentence_bert_config.json", max_seq_length="long"),
    "the setting 'is_causal'": edit("sentence_bert_config.json", config_args={"is_causal": True}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_reproduced_is_an_error_before_any_pass(stream, full, message):
    FAULTS[message](full)
    model = stream(full)
    with pytest.raises(LayerfeedError, match=message):
        embed(model, TEXTS)
    assert model.feed.stats().passes == 0


def test_bad_texts_are_named(stream, full):
    model = stream(full)
    for texts, message in [
        ("one", "texts must be a list"),
        (["fine", None], r"texts\[1\]: Give a string"),
        ([[]], "It is empty"),
        ([[5, 9999]], "token id outside"),
        ([[5] * 49], "embeds at most 48"),
        (["\ud800"], "surrogate"),
    ]:
        with pytest.raises(LayerfeedError, match=message):
            embed(model, texts)


@pytest.mark.hub
def test_all_minilm(stream, hub_cache, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The cat sits outside.", "", "  A man is playing GUITAR ", "Very long. " * 200]
    vectors = embed(stream(name, host_memory="20MB"), texts)
    reference = library(name, cache_folder=str(tmp_path), local_files_only=False)
    torch.testing.assert_close(vectors, reference.encode(texts, convert_to_tensor=True))
