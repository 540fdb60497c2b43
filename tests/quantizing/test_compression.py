"""`compression=` and bitsandbytes' arguments, which keep a quantized copy in the cache folder."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import layerfeed
from layerfeed import LayerfeedError, plan, quantize
from layerfeed.cli.main import main
from tests.support.checkpoints import (
    IDS,
    edit_json,
    reference,
    reference_logits,
    weight_files,
    write_llama,
)
from tests.support.hub_server import HubServer
from tests.support.quantized import WIDE, bnb_reference, write_fp8

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "layerfeed" / "layerfeed-quantized-v1"


def copies_in(folder):
    return sorted(path.parent for path in folder.glob("*/config.json"))


def logits_of(model):
    return model(input_ids=IDS).logits


@pytest.mark.parametrize(("level", "name"), [("4bit", "int4"), ("8bit", "int8")])
def test_the_copy_is_made_once(stream, server, cache, tmp_path, caplog, level, name):
    quantize(server.folder, tmp_path / "expected", format=name)
    expected = reference_logits(tmp_path / "expected")
    for is_first in (True, False):
        server.requests.clear()
        caplog.clear()
        model = stream(server.url, compression=level, exact=True)
        assert torch.equal(logits_of(model), expected)
        assert model.tokenizer.chat_template
        largest = max(len(each.range) for each in server.requests if each.is_for_weights)
        assert (largest > 10_000) == ("lossy" in caplog.text) == is_first
        assert "over the network" not in caplog.text
    assert len(copies_in(cache)) == 1


@torch.no_grad()
@pytest.mark.parametrize(
    "fields",
    [
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["up_proj", "layers.0.self_attn.q_proj"]},
        {"load_in_8bit": True, "llm_int8_threshold": 2.5},
    ],
    ids=["fp4", "nf4 nested", "skipping", "int8"],
)
def test_bitsandbytes_arguments_give_transformers_numbers(stream, cache, ram_path, fields):
    source = write_llama(ram_path, **WIDE)
    config = transformers.BitsAndBytesConfig(**fields)
    options = {"dtype": torch.bfloat16 if "bnb_4bit_quant_type" in fields else torch.float32}
    expected = logits_of(bnb_reference(source, quantization_config=config, **options))
    for arguments in ({"quantization_config": config}, {"quantization_config": fields}, fields):
        assert torch.equal(logits_of(stream(source, exact=True, **arguments, **options)), expected)
    (copy,) = copies_in(cache)
    if options["dtype"] == torch.float32:  # transformers casts no weight of such a checkpoint.
        assert torch.equal(logits_of(bnb_reference(copy)), expected)


def test_an_airllm_program(copy, cache, tmp_path, recwarn):
    before = weight_files(copy)
    model = layerfeed.AirLLMLlama2(
        str(copy),
        device="cpu",
        compression="4bit",
        layer_shards_saving_path=tmp_path / "shards",
        delete_original=True,
        exact=True,
    )
    (made,) = copies_in(tmp_path / "shards" / cache.name)
    with model.feed:
        assert torch.equal(logits_of(model), reference_logits(made))
    assert not any("layer_shards_saving_path" in str(each.message) for each in recwarn)
    assert weight_files(copy) == before
    assert not cache.exists()


def test_new_weights_get_a_new_copy_and_a_new_config_does_not(stream, copy, cache, caplog):
    old = logits_of(stream(copy, compression="4bit"))
    edit_json(copy / "config.json", max_position_embeddings=77)
    model = stream(copy, compression="4bit", use_cache=False, dtype="bfloat16")
    assert (model.config.max_position_embeddings, model.config.use_cache) == (77, False)
    assert len(copies_in(cache)) == 1
    write_llama(copy, shard_size="200KB", seed=1)
    assert not torch.allclose(logits_of(stream(copy, compression="4bit")), old, atol=0.1)
    assert "The old copy is kept" in caplog.text


def test_the_copy_follows_the_sources_small_files_and_dtype(stream, copy):
    edit_json(copy / "generation_config.json", repetition_penalty=5.0)
    model = stream(copy, compression="8bit")
    assert model.generation_config.repetition_penalty == 5
    assert model.name_or_path == str(copy)
    (copy / "generation_config.json").unlink()
    assert stream(copy, compression="8bit").generation_config.repetition_penalty != 5
    edit_json(copy / "config.json", dtype="bfloat16")
    assert stream(copy, compression="8bit").dtype == torch.bfloat16


def test_a_cache_inside_the_source_and_one_that_is_damaged(stream, copy):
    options = {"compression": "8bit", "layer_shards_saving_path": copy / "shards"}
    expected = logits_of(stream(copy, **options))
    assert torch.equal(logits_of(stream(copy, **options)), expected)
    (record,) = copy.rglob("layerfeed-quantized.json")
    record.write_text("{")
    assert torch.equal(logits_of(stream(copy, **options)), expected)


def test_a_cache_that_is_read_only(stream, tiny, cache, caplog):
    expected = logits_of(stream(tiny, compression="8bit"))
    (description,) = cache.glob("*.json")
    description.unlink()
    description.mkdir()  # Unlike a file's mode, this stops root too.
    assert torch.equal(logits_of(stream(tiny, compression="8bit")), expected)
    assert "read-only" in caplog.text


def test_a_source_with_a_fault_is_not_passed_over(stream, copy, cache):
    stream(copy, compression="8bit")
    weight_files(copy)[0].unlink()
    with pytest.raises(LayerfeedError, match=f"lacks .* open {copies_in(cache)[0]}"):
        stream(copy, compression="8bit")


def test_an_override_that_the_source_needs(stream, copy, tiny):
    edit_json(copy / "config.json", num_key_value_heads=4)
    found = logits_of(stream(copy, compression="8bit", num_key_value_heads=2))
    assert torch.equal(found, logits_of(stream(tiny, compression="8bit")))


def test_the_copy_opens_when_its_source_does_not(stream, copy, hub_cache, caplog, monkeypatch):
    with HubServer(copy) as hub:
        expected = logits_of(stream("org/model", compression="4bit", **hub.options))
        stream("hf://org/model", compression="4bit", revision="main", **hub.options)
    assert caplog.text.count("lossy") == 1
    offline = {"local_files_only": True, **hub.options}
    assert torch.equal(logits_of(stream("org/model", compression="4bit", **offline)), expected)
    assert "unchecked" in caplog.text
    for other in ({"compression": "8bit"}, {"compression": "4bit", "revision": "v2"}):
        with pytest.raises(LayerfeedError):
            stream("org/model", **other, **offline)

    monkeypatch.chdir(copy.parent)
    stream("./copy", compression="4bit")
    shutil.rmtree(copy)
    assert torch.equal(logits_of(stream("./copy", compression="4bit")), expected)
    monkeypatch.chdir(hub_cache.parent / "cache")
    with pytest.raises(LayerfeedError):
        stream("./copy", compression="4bit")


def test_adapters_share_the_copy_of_their_base(stream, copy, cache, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(reference(copy), config).save_pretrained(tmp_path / "lora")
    alone = logits_of(stream(tmp_path / "lora", compression="8bit"))
    given = logits_of(stream(copy, adapter=tmp_path / "lora", compression="8bit"))
    (made,) = copies_in(cache)
    assert torch.equal(alone, given)
    assert torch.equal(alone, logits_of(stream(made, adapter=tmp_path / "lora")))
    assert not torch.allclose(alone, logits_of(stream(made)), atol=1e-3)


def test_a_source_that_is_quantized_already(stream, cache, ram_path, caplog):
    source = write_fp8(ram_path)
    found = logits_of(stream(source, compression="8bit"))
    assert torch.equal(found, logits_of(stream(source)))
    assert "It is opened as it is" in caplog.text
    assert not cache.exists()
    stream(source, compression="4bit")
    assert len(copies_in(cache)) == 1


def test_callers_at_the_same_time_share_one_job(stream, tiny, cache, caplog):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: stream(tiny, compression="4bit"), range(3)))
    assert caplog.text.count("lossy") == len(copies_in(cache)) == 1
    assert all(torch.equal(logits_of(model), logits_of(models[0])) for model in models)


def test_the_disk_is_checked_before_any_weight_is_read(stream, server, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LayerfeedError, match=r"100 kB is free.*layerfeed cache.*cache_dir="):
        stream(server.url, compression="4bit")
    assert max(len(each.range) for each in server.requests if each.is_for_weights) < 10_000


def test_the_commands(tiny, copy, cache, capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    assert "not made yet" in run("plan", tiny, "--compression", "4bit", status=1)
    assert not cache.exists()
    assert "lossy" in run("generate", tiny, "Hi", "-n", "1", "--compression", "4bit")
    run("generate", copy, "Hi", "-n", "1", "--compression", "8bit")
    planned = plan(tiny, compression="4bit", device="cpu")
    assert planned.model_bytes < 0.4 * sum(path.stat().st_size for path in weight_files(tiny))

    (cache / "notes.json").write_text("{}")
    listed = run("cache")
    assert re.search(rf"kB .* {tiny} \(int4\)\n.* {copy} \(int8\)\n", listed)
    run("cache", "clear", copy)
    assert "int8" not in run("cache")
    assert len(copies_in(cache)) == 1
    run("cache", "clear")
    assert [path.name for path in cache.iterdir() if path.suffix != ".lock"] == ["notes.json"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "4bit", "nonsense": 1}, "'nonsense' is not an argument"),
        ({"compression": "4bit", "adapter": "./absent"}, "absent"),
        ({"compression": 4}, 'Give "4bit", "8bit" or None'),
        ({"compression": "4bit", "load_in_8bit": True}, "both ask"),
        ({"load_in_4bit": True, "load_in_8bit": True}, "transformers refuses"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "int4"}, '"nf4" or "fp4"'),
        ({"quantization_config": {"quant_method": "awq"}}, 'compression="4bit"'),
        ({"compression": "4bit", "layer_shards_saving_path": "s3://b/c"}, "layerfeed quantize"),
        ({"compression": "4bit", "cache_dir": "/dev/null/cache"}, "cache_dir"),
    ],
    ids=str,
)
def test_bad_arguments(stream, tiny, cache, options, message):
    with pytest.raises(LayerfeedError, match=message):
        stream(tiny, **options)
    assert not cache.exists()
