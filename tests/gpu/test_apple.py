"""The limits of Apple's GPUs, each put on the `cuda` device. None of this runs on a Mac."""

import threading
import time
from functools import partial

import pytest
import torch
import transformers
from transformers.generation.utils import DeferredStopCheck

from layerfeed import plan
from layerfeed.pipeline import scheduler
from layerfeed.pipeline.devices.blocking import BlockingDevice
from layerfeed.pipeline.devices.choice import has_dtype
from tests.gpu.test_formats import check
from tests.support.checkpoints import (
    IDS,
    assert_right,
    greedy,
    reference,
    weight_bytes,
    write_llama,
)
from tests.support.quantized import write_compressed, write_fp8
from tests.support.threads import at_once

pytestmark = pytest.mark.filterwarnings("ignore")


def limited_device(torch_device, **limits):
    device = BlockingDevice(torch_device)
    vars(device).update(limits)
    return device


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("share", [0.6, 3])
def test_no_buffer_is_larger_than_the_device_allows(on_gpu, tmp_path, simulator, kind, share):
    folder = write_llama(tmp_path, kind=kind, num_hidden_layers=24)
    most = weight_bytes(folder) // 16 // 512 * 512
    open_device = partial(limited_device, largest_block=most)
    model = on_gpu(folder, device_memory=int(share * weight_bytes(folder)), open_device=open_device)
    assert simulator.state.largest_allocation <= most < simulator.state.allocated / 4
    assert_right(model, folder)


@pytest.mark.parametrize("writer", ["fp8", "compressed-tensors"])
def test_fp8_on_a_device_that_lacks_it(on_gpu, tmp_path, simulator, caplog, request, writer):
    has_dtype.cache_clear()
    request.addfinalizer(has_dtype.cache_clear)
    if writer == "fp8":
        folder, config = write_fp8(tmp_path), transformers.FineGrainedFP8Config(dequantize=True)
        loaded = reference(folder, quantization_config=config, device_map="cpu")
    else:
        loaded = reference(folder := write_compressed(tmp_path, "FP8_DYNAMIC"))
    simulator.state.lacks_float8 = True
    check(on_gpu, folder, loaded)
    assert caplog.text.count("so the CPU converts them") == 3  # Once for each model.
    assert plan(folder, device="cuda").seconds_per_token > 0


@pytest.mark.parametrize("exclusive", [False, True])
def test_calls_need_not_use_the_device_at_once(on_gpu, tiny, monkeypatch, exclusive):
    monkeypatch.setattr(scheduler, "_PATIENCE_SECONDS", 0.01)
    model = on_gpu(tiny, open_device=partial(limited_device, is_exclusive=exclusive))
    busy, overlaps = threading.Lock(), []
    model.model.norm.register_forward_hook(lambda *_: overlaps.append(busy.locked()))

    def dawdle(_, scores):
        with busy:
            time.sleep(1)
        return scores

    calls = [partial(greedy, model, count=2, logits_processor=[dawdle]), partial(greedy, model)]
    assert [future.result().shape[1] for future in at_once(model, calls)] == [14, 16]
    assert any(overlaps) is not exclusive


def test_the_end_of_a_text_costs_no_further_pass(on_gpu, tiny, monkeypatch):
    decide = DeferredStopCheck.is_supported
    as_on_mps = staticmethod(lambda _, *args, **more: decide(torch.device("mps"), *args, **more))
    loaded, calls = reference(tiny).cuda(), []
    options = {"eos_token_id": int(greedy(loaded, IDS[:1], 3)[0, -1]), "min_new_tokens": None}
    monkeypatch.setattr(DeferredStopCheck, "is_supported", as_on_mps)
    loaded.register_forward_hook(lambda *_: calls.append(0))
    expected, model = greedy(loaded, IDS[:1], 9, **options), on_gpu(tiny)
    assert torch.equal(greedy(model, IDS[:1], 9, **options), expected)
    assert model.feed.stats().passes == expected.shape[1] - IDS.shape[1] == len(calls) - 1
