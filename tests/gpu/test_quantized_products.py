"""Which kernel multiplies by quantized weights on `cuda`, and what that costs."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from benchmarks.gpu_quantized import FORMATS, LIBRARIES, count_layer, write_layer
from layerfeed.common.hooks import warn_once
from layerfeed.weights.kernels.gpu import by_bitsandbytes, by_triton
from layerfeed.weights.recipes import evaluation
from tests import simulated_cuda
from tests.weights.kernels.gpu.products import DTYPES, ENCODINGS, check_fused, check_tiles

SMALL = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2}
NF4 = "NF4 nested"
on_hardware = pytest.mark.skipif(simulated_cuda.is_loaded(), reason="Triton needs a real card")


@pytest.fixture(autouse=True)
def nothing_tried_yet(monkeypatch):
    warn_once.cache_clear()
    for trial in (by_triton.TRIAL, by_bitsandbytes.TRIAL):
        monkeypatch.setattr(trial, "failure", None)
        monkeypatch.setattr(trial, "passed", set())


@pytest.fixture
def open_layer(on_gpu, ram_path):
    def write_and_open(name, fields=SMALL, **options):
        pytest.importorskip(LIBRARIES.get(name, "torch"))
        if not any(ram_path.iterdir()):
            write_layer(ram_path, name, fields)
        return on_gpu(ram_path, **{"device_memory": "auto", "least_cap": 1 << 20} | options)

    return write_and_open


def calls_of(model):
    return model.lm_head.weight.state.provider.multiplier.calls


@pytest.mark.parametrize("name", FORMATS)
def test_the_plain_path_never_waits_and_takes_whole_matrices(open_layer, simulator, name):
    by_bitsandbytes.TRIAL.failure = "It is turned off."
    model = open_layer(name)
    launches, syncs = count_layer(model)
    assert calls_of(model) == {"the plain path": 2 * 7}
    assert syncs == 0
    assert launches < 50 + 7 * 16  # Those of any layer, and one tile for each matrix.


@pytest.mark.parametrize("name", FORMATS)
def test_temporaries_are_about_as_large_as_a_tile(open_layer, simulator, monkeypatch, name):
    by_bitsandbytes.TRIAL.failure = "It is turned off."
    weights_in_a_tile = 1 << 19
    monkeypatch.setattr(evaluation, "_TILE_ON_DEVICE", weights_in_a_tile)
    weight = (
        open_layer(name, SMALL | {"intermediate_size": 4096}).model.layers[0].mlp.up_proj.weight
    )
    x = torch.ones(1, 256, dtype=torch.float16, device="cuda")
    functional.linear(x, weight)
    simulator.leave_free(1.3 * weights_in_a_tile * x.itemsize)
    functional.linear(x, weight)


def test_where_triton_cannot_run_there_is_one_notice(open_layer, simulator, caplog):
    model = open_layer("AWQ")
    for tokens in (1, 3, 20):
        model(torch.arange(tokens, device="cuda")[None])
    assert calls_of(model) == {"the plain path": 3 * 7}
    (notice,) = caplog.messages
    assert "Triton cannot run here" in notice


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each == NF4 else on_hardware) for each in FORMATS]
)
@pytest.mark.parametrize("device_memory", ["min", "auto"])
def test_the_gpu_kernels_take_the_products(open_layer, name, device_memory):
    library = "bitsandbytes" if name == NF4 else "Triton"
    model = open_layer(name, device_memory=device_memory, least_cap=None)
    exact = open_layer(name, exact=True, dtype="float32")
    for tokens, kernel in ((1, "fused"), (40, "in tiles")):
        ids = torch.arange(3, 3 + tokens, device="cuda")[None]
        calls_of(model).clear()
        logits, expected = model(ids).logits, exact(ids).logits
        assert calls_of(model).keys() == {f"{library}, {kernel}"}
        assert (logits - expected).norm() < 5e-3 * expected.norm()
        assert torch.equal(model(ids).logits, logits)


def test_bitsandbytes_fused_product_uploads_and_rebuilds_nothing(
    open_layer, simulator, monkeypatch
):
    model = open_layer(NF4)
    _, syncs = count_layer(model)
    monkeypatch.setattr("bitsandbytes.functional.QuantState.__init__", None)
    count_layer(model)
    assert calls_of(model) == {"bitsandbytes, fused": 4 * 7}
    assert syncs == 0


@on_hardware
@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("transposed", [False, True])
def test_triton_against_float64(name, transposed):
    for dtype, (outputs, inputs) in zip(DTYPES, [(512, 2048), (275, 1100), (1, 37)], strict=True):
        for check in (check_fused, partial(check_tiles, lines=80)):
            check(name, dtype, "cuda", transposed=transposed, outputs=outputs, inputs=inputs)
