"""The largest published models at their true widths, as sparse files with their layers cut down."""

import copy
import dataclasses
import re
import sys

import pytest
import torch

import layerfeed
from benchmarks.large_models import SparseServer
from benchmarks.published import MODELS, published, write_published

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Its files would not be sparse.")

# From the published index files and headers: bytes, tensors and shards.
TOTALS = {
    "DeepSeek-V3": (688_574_839_360, 91_991, 163),
    "Kimi-K2": (1_029_173_256_720, 139_644, 61),
    "Kimi-K2-Thinking": (594_205_920_512, 208_276, 62),
    "Kimi-K2.5": (595_148_192_736, 208_550, 64),
    "Qwen3-235B": (470_187_269_120, 36_945, 118),
    "gpt-oss-120b": (65_248_815_744, 687, 15),
}
# The fewest layers that have each kind of layer, and the share of the experts that a token picks.
CUTS = {
    "gpt-oss-120b": (1, 4 / 128),
    "DeepSeek-V3": (2, 8 / 256),
    "DeepSeek-V3.1-NVFP4": (1, 8 / 256),
    "Kimi-K2": (1, 8 / 384),
    "Kimi-K2-Thinking": (1, 8 / 384),
    "Kimi-K2.5": (2, 8 / 384),
    "Qwen3-235B": (1, 8 / 128),
    "Llama-3.1-405B-FP8": (1, 0),
    "Llama-4-Maverick-FP8": (2, 1 / 128),
}
# Planning probes for seconds, and K2 and K2-Thinking have no layout that these lack.
PLANNED = [name for name in CUTS if name not in ("Kimi-K2", "Kimi-K2-Thinking")]
NOT_FOR_A_TOKEN = re.compile(r"embed_tokens|vision|projector|inv_freq|weight_shape|input_scale")


def bytes_for_a_token(name):
    """Counted from the headers alone."""
    layers, picked = CUTS[name]
    return sum(
        tensor.size * (picked if ".experts." in key else 1)
        for key, tensor in published(name, layers).tensors.items()
        if not NOT_FOR_A_TOKEN.search(key) and f"model.layers.{layers}." not in key
    )


@pytest.mark.parametrize("name", TOTALS)
def test_the_sizes_are_the_published_ones(name):
    checkpoint = published(name)
    tensors = checkpoint.tensors.values()
    size, count, shards = TOTALS[name]
    assert (sum(tensor.size for tensor in tensors), len(tensors)) == (size, count)
    assert len(checkpoint.shards) == pytest.approx(shards, abs=1)


@pytest.mark.parametrize("name", MODELS)
def test_a_token_reads_only_what_it_needs(stream, tmp_path, name):
    write_published(tmp_path, name, CUTS[name][0])
    model = stream(tmp_path)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    (logits,) = model.generate(torch.tensor([[5]]), **options).logits
    assert logits.shape == (1, model.config.get_text_config().vocab_size)
    assert not logits.any()  # As the weights are zeros.
    stats, needed = model.feed.stats(), bytes_for_a_token(name)
    # What the budget holds may have been read ahead for the next token.
    assert needed * 0.9999 < stats.bytes_read < needed + stats.host_bytes


@pytest.mark.parametrize("name", PLANNED)
def test_the_plan(tmp_path, name):
    write_published(tmp_path, name, CUTS[name][0])
    plan = layerfeed.plan(tmp_path, device="cpu", host_memory="min")
    # It may count the projector of images, which a token of text does not use.
    tensors = published(name, CUTS[name][0]).tensors
    projector = sum(tensor.size for key, tensor in tensors.items() if "projector" in key)
    needed = bytes_for_a_token(name)
    assert needed * 0.9999 < plan.bytes_per_token < (needed + projector) * 1.0001
    assert plan.least_host_memory < 300e6


@pytest.mark.parametrize("name", ["Kimi-K2.5", "DeepSeek-V3.1-NVFP4"])
def test_the_requests_of_opening_do_not_grow_with_the_matrices(stream, tmp_path, name):
    counts = []
    for experts in (16, 256):
        config = copy.deepcopy(MODELS[name].config)
        text = config.get("text_config", config)
        text.update(num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=experts)
        checkpoint = MODELS[name].lay_out(config)
        folder = tmp_path / str(experts)
        dataclasses.replace(checkpoint, shards=[checkpoint.tensors]).write(folder)
        with SparseServer(folder) as server:
            stream(server.url)
        counts.append(sum(request.is_for_weights for request in server.requests))
    few, many = counts
    assert 0 < many <= few + 1  # A long header takes a second request.
