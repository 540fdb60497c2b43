"""What programs written for transformers, PEFT and AirLLM pass."""

import shutil

import pytest
import torch
import transformers

import layerfeed
from layerfeed import LayerfeedError
from layerfeed.api.options import parse_options
from tests.support.checkpoints import IDS, assert_right, edit_json, reference_logits


def test_arguments_that_change_nothing_for_this_checkpoint(stream, tiny):
    options = {"ignore_mismatched_sizes": True, "disable_mmap": True, "_fast_init": False}
    options |= {"adapter_kwargs": {}, "adapter_name": "default", "is_trainable": False}
    options |= {"tp_size": 1, "code_revision": None, "from_tf": False, "revision": "main"}
    options |= {"device_map": {"model.embed_tokens": "cpu", "model.layers": "disk"}}
    options |= {"dtype": {"": torch.float32}}
    with pytest.warns(UserWarning, match="force_download"):
        assert_right(stream(tiny, force_download=True, **options), tiny)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore_mismatched_sizes": True, "vocab_size": 400}, "differs from the config"),
        ({"proxies": {"https": "127.0.0.1:9"}}, "HTTPS_PROXY"),
        ({"gguf_file": "model.gguf"}, "llama.cpp"),
        ({"max_memory": "1GB"}, "must be a dict"),
        ({"max_memory": {"gpu": "1GB"}}, "the key 'gpu'"),
        ({"max_memory": {"cpu": "lots"}}, "max_memory.*not a size"),
        ({"adapter_kwargs": {"r": 8}}, "revision, subfolder, token"),
        ({"subfolder": "a", "adapter_kwargs": {"subfolder": "b"}}, "differ on the source's"),
        ({"quantization_config": transformers.FineGrainedFP8Config()}, "in that format"),
        ({"config": 3}, "config object"),
        ({"generation_config": {"top_k": 1}}, "GenerationConfig"),
    ],
    ids=lambda each: each if isinstance(each, str) else next(iter(each)),
)
def test_what_cannot_be_obeyed_has_a_cure(stream, tiny, options, message):
    with pytest.raises(LayerfeedError, match=message):
        stream(tiny, **options)


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        ({"max_memory": {"cpu": "1GiB"}}, 2**30),
        ({"max_memory": {0: "8GB", "cpu": 5000, "disk": "1TB"}, "device": "cpu"}, 5000),
        ({"max_memory": {"cpu": "1GB"}, "host_memory": "2GB"}, 10**9),
        ({"max_memory": {"cpu": "2GB"}, "host_memory": "1GB"}, 10**9),
        ({"max_memory": {"cpu": "0GiB"}}, "min"),
    ],
)
def test_max_memory_is_the_budget(options, budget):
    settings = parse_options("unused", options | {"device_map": "auto"})[1]
    assert (settings.device.type, settings.limits.host.size) == ("cpu", budget)


def test_max_memory_bounds_a_model(stream, tiny):
    model = stream(tiny, host_memory="auto", max_memory={"cpu": "300kB"})
    assert_right(model, tiny)
    assert 0 < model.feed.stats().host_bytes <= 300_000 < model.get_memory_footprint()


def test_a_generation_config_stands_in_for_a_damaged_file(stream, copy):
    (copy / "generation_config.json").write_text("{")
    given = transformers.GenerationConfig(max_new_tokens=3)
    assert stream(copy, generation_config=given).generation_config.max_new_tokens == 3


def test_a_config_by_name_is_read_at_the_revision(stream, tiny, ram_path):
    repository = ram_path / "models--org--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, eps in (("main", "1" * 40, 0.5), ("v1", "2" * 40, 0.1)):
        (repository / "refs" / branch).write_text(commit)
        snapshot = shutil.copytree(tiny, repository / "snapshots" / commit)
        edit_json(snapshot / "config.json", rms_norm_eps=eps)
    options = {"revision": "v1", "cache_dir": ram_path, "local_files_only": True}
    assert_right(stream("org/model", config="org/model", **options), tiny, rms_norm_eps=0.1)


def test_airllms_classes(tiny):
    from layerfeed import AirLLMLlama2, AirLLMQWen2

    with pytest.warns(UserWarning, match="max_seq_len"):
        model = AirLLMLlama2(str(tiny), "cpu", torch.bfloat16, 128, exact=True)
    with model.feed:
        assert torch.equal(model(IDS).logits, reference_logits(tiny, dtype=torch.bfloat16))
    model = AirLLMQWen2(model_local_path_or_repo_id=tiny, device="cpu", hf_token="unused")
    with model.feed:
        assert_right(model, tiny)


def test_dir_lists_the_public_names_alone():
    names = {name for name in dir(layerfeed) if not name.startswith(("__", "AirLLM"))}
    assert names == set(layerfeed.__all__)
    assert {"AirLLMLlama2", "AirLLMQwen3_5", "__version__"} <= set(dir(layerfeed))
    assert all(hasattr(layerfeed, name) for name in dir(layerfeed))
