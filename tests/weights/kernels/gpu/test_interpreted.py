"""The Triton kernels in Triton's interpreter, which computes on the CPU with numpy."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from layerfeed.weights.recipes.encoding import E2M1_VALUES
from tests.weights.kernels.gpu import interpreter
from tests.weights.kernels.gpu.products import DTYPES, ENCODINGS, check_fused, check_tiles

FIXTURES = Path(__file__).parents[3] / "fixtures" / "quantized"
pytest.importorskip("triton")
# Each encoding takes the dtypes in turn.
CASES = [(name, DTYPES[number % 3]) for number, name in enumerate(ENCODINGS)]


@pytest.fixture(scope="module")
def interpret():
    """Triton decides whether to interpret when it is imported, so this needs a new process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, interpreter.start) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            process.submit(int).result()  # The first call starts it.
        yield lambda *call, **options: process.submit(*call, **options).result()


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_the_fused_product(interpret, name, dtype):
    """Both ways round, over more than one block in each direction, and with ragged edges."""
    rows, columns = (139, 35) if ENCODINGS[name].packing == "gptq" else (21, 267)
    interpret(check_fused, name, dtype, "cpu", transposed=True, outputs=rows, inputs=columns)
    interpret(check_fused, name, dtype, "cpu", transposed=False, outputs=columns, inputs=rows)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_tiles_have_every_weight_rounded_once(interpret, name, dtype):
    if ENCODINGS[name].rows_are_inputs:
        shape = {"transposed": False, "outputs": 275, "inputs": 139, "lines": 192}
    else:
        shape = {"transposed": True, "outputs": 139, "inputs": 267, "lines": 50}
    interpret(check_tiles, name, dtype, "cpu", **shape)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gptq", {"transposed": True, "outputs": 139, "inputs": 35, "lines": 50}),
        ("fp8", {"transposed": False, "outputs": 300, "inputs": 21, "lines": 48}),
    ],
)
def test_tiles_that_begin_inside_a_block(interpret, name, shape):
    interpret(check_tiles, name, torch.float32, "cpu", **shape)


@pytest.mark.parametrize(("name", "inputs"), [("gptq", 1100), ("awq", 150), ("int4", 2100)])
def test_programs_that_share_the_inputs(interpret, name, inputs):
    shape = {"transposed": name == "int4", "outputs": 8, "inputs": inputs}
    interpret(check_fused, name, torch.float16, "cpu", **shape, tokens=3)


@pytest.mark.parametrize("name", ["gptq", "int4", "mxfp4", "fp8"])
@pytest.mark.parametrize("exponent", [-100, 100])
def test_extreme_scales(interpret, name, exponent):
    shape = {"transposed": name != "gptq", "outputs": 1, "inputs": 37}
    interpret(check_fused, name, torch.bfloat16, "cpu", **shape, exponent=exponent)


@pytest.mark.parametrize(
    ("name", "stored", "scale"),
    [("fp8", 1, 1), ("fp8 e5m2", 127, 1), ("mxfp4", 0, 2.0**-127), ("mxfp4", 254, 2.0**127)],
)
def test_every_code(interpret, name, stored, scale):
    codes = torch.arange(256).byte()
    if name == "mxfp4":
        table = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)])
        values = table[torch.stack([codes & 15, codes >> 4], 1).flatten().long()]
    else:
        values = codes.view(torch.float8_e4m3fn if name == "fp8" else torch.float8_e5m2).float()
    found = torch.tensor(interpret(interpreter.every_code, name, stored))
    torch.testing.assert_close(found, values * scale, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4 divided", "mxfp8"])
def test_every_byte_of_a_scale(interpret, name):
    interpret(interpreter.check_every_scale, name)


@pytest.mark.parametrize("name", ["gptq act-order", "int4 act-order"])
def test_a_group_that_does_not_exist_is_never_read(interpret, name):
    wild, nearest = interpret(interpreter.with_wild_groups, name)
    assert wild == nearest


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "modelopt-nvfp4"])
def test_a_whole_model(interpret, stream, name):
    ids = [[5], list(range(5, 17))]
    logits, kernels = interpret(interpreter.run_model, FIXTURES / name, ids)
    assert kernels == {"Triton, fused", "Triton, in tiles"}
    exact = stream(FIXTURES / name, dtype="float32", exact=True)
    for each, found in zip(ids, logits, strict=True):
        torch.testing.assert_close(torch.tensor(found), exact(torch.tensor([each])).logits)
