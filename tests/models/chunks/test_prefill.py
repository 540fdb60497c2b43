"""`prefill_chunk_size` in a plain `generate`."""

import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache

from layerfeed import generate_batch
from layerfeed.common.hooks import warn_once
from layerfeed.models import compat
from layerfeed.models.chunks import prefill
from tests.batch.memory.test_estimate import peak_growth
from tests.support.checkpoints import greedy, reference, weight_bytes, write_llama
from tests.support.engine import GATED_DELTA, KINDS_OF_ATTENTION
from tests.support.prompts import random_prompts, write_long

IDS = torch.tensor(random_prompts(2, 45, 45))
DETAILS = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
DETAILS |= {"output_logits": True, "return_dict_in_generate": True}


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS_OF_ATTENTION)
def test_padded_chunks_take_one_pass(stream, ram_path, monkeypatch, kind):
    monkeypatch.setattr(prefill, "_ENTRIES_IN_A_TILE", 100)
    folder = write_llama(ram_path, **KINDS_OF_ATTENTION[kind])
    model, loaded = stream(folder), reference(folder, experts_implementation="eager")
    mask = torch.ones_like(IDS)
    mask[1, :13] = 0
    widths = []
    model.model.layers[0].register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    with torch.inference_mode():
        found = model.generate(IDS, attention_mask=mask, prefill_chunk_size=11, **DETAILS)
    assert_same(found, loaded.generate(IDS, attention_mask=mask, **DETAILS))
    assert sorted(widths) == [1, 1, 1, 11, 11, 11, 11]
    assert model.feed.stats().passes == 3
    assert model.feed.stats().bytes_read < 3.6 * weight_bytes(folder)


def test_each_chunk_computes_under_the_callers_autocast(stream, tiny):
    model, dtypes = stream(tiny), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        greedy(model, IDS, 1, prefill_chunk_size=15)
    assert dtypes == [torch.bfloat16] * 3
    assert model.feed.stats().passes == 1


def test_chunks_go_on_from_a_cache(stream, tiny):
    model, cache = stream(tiny), {compat.cache_argument(): DynamicCache()}
    model(IDS[:, :20], **cache)
    found = greedy(model, IDS, prefill_chunk_size=10, **cache, **DETAILS)
    assert_same(found, greedy(reference(tiny), IDS, **DETAILS))
    assert model.feed.stats().passes == 1 + 3


def test_chunks_that_cannot_all_wait_take_several_passes(stream, tiny, monkeypatch, caplog):
    warn_once.cache_clear()
    model, mask = stream(tiny), torch.ones_like(IDS)
    mask[1, :13] = 0
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=800_000))
    found = model.generate(IDS, attention_mask=mask, prefill_chunk_size=10, **DETAILS)
    assert_same(found, reference(tiny).generate(IDS, attention_mask=mask, **DETAILS))
    assert model.feed.stats().passes == 3 + 2
    assert "its chunks take several passes" in caplog.text


def test_an_error_in_one_chunk_is_raised(stream, tiny):
    def refuse(_, inputs):
        if inputs[0].shape[1] == 5:
            raise ValueError("the last chunk")

    model = stream(tiny)
    hook = model.model.layers[1].register_forward_pre_hook(refuse)
    with pytest.raises(ValueError, match="the last chunk"):
        greedy(model, IDS, prefill_chunk_size=10)
    hook.remove()
    assert torch.equal(greedy(model, IDS, prefill_chunk_size=10), greedy(reference(tiny), IDS))


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_cannot_says_so(stream, ram_path, caplog):
    warn_once.cache_clear()
    folder = write_llama(ram_path, **GATED_DELTA)
    found = greedy(model := stream(folder), IDS, 1, prefill_chunk_size=16)
    assert torch.equal(found, greedy(reference(folder), IDS, 1, prefill_chunk_size=16))
    assert model.feed.stats().passes == 3
    assert "takes a pass, because the model has recurrent layers" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc")
def test_waiting_chunks_hold_neither_masks_nor_scores(stream, tmp_path):
    """Those would take 250 MB and 500 MB."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = stream(write_long(tmp_path, **heads), attn_implementation="eager")
    ids = torch.tensor(random_prompts(1, 10_000, 10_000))
    found, growth = peak_growth(lambda: greedy(model, ids, 1, prefill_chunk_size=2500))
    assert growth < 170e6
    (completion,) = generate_batch(model, ids, max_new_tokens=1)
    assert completion.token_ids == found[0, -1:].tolist()
    assert model.feed.stats().passes == 2
