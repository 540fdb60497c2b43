"""The public interface of commit ae5d6c3. These tests pass on that commit too."""

import pytest
import torch

import layerfeed
from layerfeed.storage import Store
from tests.compatibility import surface
from tests.support.checkpoints import IDS, assert_right, reference_logits

# What `from_pretrained` takes beyond its signature, with a value that changes no result.
HARMLESS_KEYWORDS = {
    # transformers' own.
    "attn_implementation": "sdpa",
    "experts_implementation": "eager",
    "key_mapping": {},
    "variant": None,
    "use_safetensors": True,
    "local_files_only": True,
    "use_auth_token": "unused",
    "low_cpu_mem_usage": True,
    "weights_only": True,
    "offload_folder": "unused",
    "offload_state_dict": True,
    "offload_buffers": True,
    # Those of transformers that are taken at their defaults alone.
    "ignore_mismatched_sizes": False,
    "use_kernels": False,
    "output_loading_info": False,
    "force_download": False,
    "max_memory": None,
    "gguf_file": None,
    "tp_plan": None,
    "proxies": None,
    "state_dict": None,
    "quantization_config": None,
    "load_in_4bit": False,
    "load_in_8bit": False,
    # AirLLM's.
    "hf_token": "unused",
    "prefetching": False,
    "profiling_mode": True,
    "compression": None,
}
NEEDLESS_KEYWORDS = {
    "layer_shards_saving_path": "unused",
    "max_seq_len": 4,
    "delete_original": True,
}
SAMPLING_KEYWORDS = {
    "do_sample": True,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 1,
    "seed": 3,
    "stop": ["never said"],
    "eos_token_id": 2,
    "min_new_tokens": 1,
    "repetition_penalty": 1.1,
    "bad_words_ids": [[8]],
    "sequence_bias": [[[7], 100.0]],
    "suppress_tokens": [9],
}


def lost(recorded, current):
    """The recorded facts that hold no longer."""
    return [
        f"{name}: {fact}"
        for name, facts in recorded.items()
        for fact in facts
        if fact not in current.get(name, [])
    ]


def test_nothing_public_was_removed_or_changed(tiny):
    recorded = surface.read_record()
    assert len(recorded) > 50
    assert lost(recorded, surface.describe(tiny)) == []


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda source, new=0, *, exact=False, newer=0, **options: None, True),
        (lambda source, exact=False, **options: None, True),
        (lambda source, *, exact=True, **options: None, False),
        (lambda source, *, new, exact=False, **options: None, False),
        (lambda path, *, exact=False, **options: None, False),
        (lambda *, source, exact=False, **options: None, False),
        (lambda source, **options: None, False),
        (lambda source, *, exact=False: None, False),
    ],
)
def test_only_an_addition_to_a_signature_passes(later, is_compatible):
    recorded = {"f": surface.describe_signature(lambda source, *, exact=False, **options: None)}
    assert (not lost(recorded, {"f": surface.describe_signature(later)})) == is_compatible


def test_what_needs_no_import_of_its_own():
    assert isinstance(layerfeed.__version__, str)
    assert layerfeed.ray.Predictor.__name__ == "Predictor"


def test_a_store_with_the_four_methods_is_still_whole():
    methods = dict.fromkeys(["list", "stat", "read_into", "aclose"], lambda *_: None)
    assert isinstance(type("Mine", (), methods)(), Store)


def test_the_keywords_that_change_no_result(stream, tiny):
    assert_right(stream(tiny, **HARMLESS_KEYWORDS), tiny)
    with pytest.warns(UserWarning, match="does not need"):
        assert_right(stream(tiny, **NEEDLESS_KEYWORDS), tiny)


def test_the_keywords_that_transformers_gives_a_meaning(tiny):
    options = {"torch_dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.1}
    model = layerfeed.AutoModel.from_pretrained(
        pretrained_model_name_or_path=tiny, device_map={"": "cpu"}, exact=True, **options
    )
    options["dtype"] = options.pop("torch_dtype")
    with model.feed:
        assert torch.equal(model(IDS).logits, reference_logits(tiny, **options))


def test_the_sampling_keywords_of_a_batch(stream, tiny):
    model = stream(tiny)
    (completion,) = layerfeed.generate_batch(model, ["Hi"], max_new_tokens=2, **SAMPLING_KEYWORDS)
    assert completion.token_ids == [7, 7]
