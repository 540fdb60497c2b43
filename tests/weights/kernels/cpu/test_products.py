"""Each generated kernel against expanding and multiplying in float64."""

import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerfeed.weights.kernels.cpu import by_rows, calls, products, threads
from layerfeed.weights.kernels.cpu.job import CallFields
from layerfeed.weights.kernels.cpu.target import AVX2, AVX512, PORTABLE, target_here
from layerfeed.weights.kernels.matrix import Case, Task
from tests.support.encodings import (
    PLAIN,
    QUANTIZED,
    SMALL_GROUPS,
    possible_shape,
    random_matrix,
    with_every_scale,
)
from tests.weights.kernels.cpu.guard_pages import guarded, guarded_zeros

# x86 runs the portable code too, once it is told that it can convert float16.
PORTABLE_ON_X86 = PORTABLE._replace(features="+f16c")
RUNNABLE = {AVX512: [AVX512, AVX2, PORTABLE_ON_X86], AVX2: [AVX2, PORTABLE_ON_X86]}
TARGETS = RUNNABLE.get(target_here(), [PORTABLE])
ENCODINGS = QUANTIZED | PLAIN
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
sides = st.integers(1, 300) | st.sampled_from([64, 128, 192, 256, 384])


def run(multiply, target, matrix, x, transposed=None, tile_dtype=torch.float32, tile=None):
    encoding = matrix.encoding
    transposed = not encoding.rows_are_inputs if transposed is None else transposed
    case = Case("cpu", encoding, True, transposed, len(x), x.dtype, tile_dtype)
    tile = torch.empty(1 << 16, dtype=torch.uint8) if tile is None else tile
    return multiply(target, Task(x, matrix, case, tile, keeps_sums=True))


def assert_rounding_alone(found, x, right):
    """A float32 sum is off by a few last bits of the sum of its terms' sizes."""
    assert found.shape == (len(x), right.shape[1])
    sizes = x.double().abs() @ right.abs().clamp(min=right.abs().mean() / 8)
    assert ((found - x.double() @ right).abs() <= 2e-6 * sizes).all()


@pytest.fixture(autouse=True)
def guarded_work_memory(monkeypatch):
    """Each buffer that a fused product writes to ends at a guard page too."""
    monkeypatch.setattr(calls, "zeros", guarded_zeros)


@each_target
@pytest.mark.parametrize("name", ENCODINGS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(sides, sides),
    tokens=st.sampled_from([1, 1, 7, 8, 23]),
    gap=st.sampled_from([0, 0, None, 1, 3]),
    exponent=st.sampled_from([0, -100, -14, 13, 100]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    flip=st.booleans(),
)
def test_any_shape_alignment_and_scale(target, name, shape, tokens, gap, exponent, dtype, flip):
    """A byte read beyond an operand, or written beyond the tile, would end the process."""
    encoding = ENCODINGS[name]
    shape = possible_shape(encoding, *shape)
    place = partial(guarded, gap=gap)
    matrix, value = random_matrix(encoding, shape, exponent=exponent, seed=shape[0], place=place)
    transposed = flip if name in PLAIN else not encoding.rows_are_inputs
    right = value.T if transposed else value
    x = torch.randn(tokens, len(right), generator=torch.Generator().manual_seed(0)).to(dtype)
    x = guarded(x)
    before = x.clone()
    assert_rounding_alone(run(products.multiply_fused, target, matrix, x, transposed), x, right)
    if name not in PLAIN:
        tile = guarded(torch.zeros(16 * 4 * len(right), dtype=torch.uint8))
        found = run(products.multiply_expanded, target, matrix, x, tile=tile)
        assert_rounding_alone(found, x, right)
        # As in a backward pass, with enough tokens that they are summed in parts.
        other = torch.randn(tokens * 13, right.shape[1], generator=torch.Generator().manual_seed(0))
        found = run(products.multiply_expanded, target, matrix, other, not transposed, tile=tile)
        assert_rounding_alone(found, other, right.T)
    assert torch.equal(x, before)


@each_target
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", *SMALL_GROUPS])
def test_several_blocks_in_one_turn(target, name):
    encoding = (ENCODINGS | SMALL_GROUPS)[name]
    assert by_rows.span_of(encoding, 192, target.lanes) > encoding.width
    matrix, value = random_matrix(encoding, (21, 192), place=guarded)
    x = torch.randn(1, 192)
    for kernel in (products.multiply_fused, products.multiply_expanded):
        assert_rounding_alone(run(kernel, target, matrix, x), x, value.T)


@each_target
@pytest.mark.parametrize("name", ["nf4 nested", "gptq act-order", "awq"])
def test_a_prepared_product_works_in_the_least_tile_that_it_takes(target, name):
    matrix, value = random_matrix(ENCODINGS[name], (264, 136))
    right = value if matrix.encoding.rows_are_inputs else value.T
    prepare = partial(run, products.prepare_fused, target, matrix, torch.empty(1, len(right)))
    tiles = (torch.empty(size, dtype=torch.uint8) for size in range(0, 1 << 16, 16))
    tile = guarded(next(tile for tile in tiles if prepare(tile=tile)))
    assert len(tile) >= 4 * sum(right.shape)
    call = prepare(tile=tile)
    for x in torch.randn(2, 1, len(right)):
        tile.fill_(255)  # As a float32, that is NaN.
        assert_rounding_alone(call(x, (1, right.shape[1])), x, right)
        assert (tile != 255).any()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("tokens", [1, 23])
def test_shares_that_shrink_leave_out_no_row(monkeypatch, count, tokens):
    matrix, value = random_matrix(ENCODINGS["nf4"], (1003, 128), place=guarded)
    monkeypatch.setattr(products, "_WEIGHTS_IN_A_SHARE", 1)
    monkeypatch.setattr(calls, "threads_for", lambda _: count)
    monkeypatch.setattr(threads, "openmp_of_torch", lambda: None)
    x = torch.randn(tokens, 128)
    assert_rounding_alone(run(products.multiply_fused, TARGETS[0], matrix, x), x, value.T)


@pytest.mark.parametrize(
    ("parts", "sizes"), [(2, [52, 28, 12, 8]), (101, [4] * 25)], ids=["shrinking", "even"]
)
def test_the_sizes_of_shares(parts, sizes):
    def write(emit):
        """Each share notes its size at its first row."""
        with emit.shrinking_shares(emit.job.height) as (start, stop):
            emit.job.out.store(start, stop - start)

    matrix, _ = random_matrix(ENCODINGS["nf4"], (1, 64))
    noted = torch.zeros(100, dtype=torch.int64)
    call = CallFields._make([0] * len(CallFields._fields))
    call = call._replace(out=noted.data_ptr(), step=4, height=len(noted), parts=parts)
    calls.function(TARGETS[0], write).call(calls.job(matrix, call))
    assert noted[noted > 0].tolist() == sizes


def test_a_guard_page_ends_the_process():
    program = (
        "import ctypes, torch; from tests.weights.kernels.cpu.guard_pages import guarded;"
        "kept = guarded(torch.ones(5)); ctypes.string_at(kept.data_ptr(), 20); print('within');"
        "ctypes.string_at(kept.data_ptr(), 21)"
    )
    done = subprocess.run([sys.executable, "-uc", program], capture_output=True, check=False)
    assert done.stdout == b"within\n"
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


@each_target
@pytest.mark.parametrize("name", ["nf4 nested", "gptq act-order", "awq"])
def test_every_number_of_tokens_at_once(target, name):
    matrix, value = random_matrix(ENCODINGS[name], (256, 256))
    right = value if matrix.encoding.rows_are_inputs else value.T
    for tokens in range(1, 14):
        x = torch.randn(tokens, 512)[:, ::2]
        assert_rounding_alone(run(products.multiply_fused, target, matrix, x), x, right)


@pytest.mark.parametrize("name", ["nf4", "gptq act-order", "awq", "bfloat16"])
@pytest.mark.parametrize("openmp", [True, False], ids=["torch's threads", "a pool"])
def test_threads_change_no_bit(monkeypatch, name, openmp):
    matrix, value = random_matrix(ENCODINGS[name], (520, 1024))
    x = torch.randn(7, len(value) if matrix.encoding.rows_are_inputs else value.shape[1])
    kernels = [products.multiply_fused, products.multiply_expanded][: 1 if name in PLAIN else 2]
    alone = [run(kernel, TARGETS[0], matrix, x) for kernel in kernels]

    teams, parallel = [], threads.openmp_of_torch() if openmp else threads._run_in_pool

    def note(function, job, count, *flags):
        parallel(function, job, count, *flags)
        teams.append((count, job[0]))

    monkeypatch.setattr(threads, "openmp_of_torch", lambda: note if openmp else None)
    monkeypatch.setattr(threads, "_run_in_pool", note)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(calls, "_WORK_FOR_THREADS", 1)
    for kernel, expected in zip(kernels, alone, strict=True):
        teams.clear()
        assert torch.equal(run(kernel, TARGETS[0], matrix, x), expected)
        assert {count for count, _ in teams} == {3}
        assert all(taken > 0 for _, taken in teams)


@each_target
@pytest.mark.parametrize("name", ["mxfp4", "gptq"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_tile_is_rounded_to_nearest(target, name, dtype):
    """A CPU with instructions for 16 bits gets its tiles in those."""
    matrix, value = random_matrix(ENCODINGS[name], (136, 136), exponent=-5)
    x = torch.eye(136, dtype=dtype)
    found = run(products.multiply_expanded, target, matrix, x, tile_dtype=dtype)
    right = value if matrix.encoding.rows_are_inputs else value.T
    assert torch.equal(found, right.to(dtype).float())


@each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_result_is_the_rounded_sum(target, dtype):
    matrix, _ = random_matrix(ENCODINGS["int8"], (77, 100), exponent=5)
    x = torch.randn(3, 100).to(dtype)
    x[2, 0] = torch.nan
    sums = run(products.multiply_fused, target, matrix, x)
    case = Case("cpu", matrix.encoding, True, True, len(x), dtype, dtype)
    found = products.multiply_fused(target, Task(x, matrix, case, x, keeps_sums=False))
    torch.testing.assert_close(found, sums.to(dtype), rtol=0, atol=0, equal_nan=True)


@each_target
@pytest.mark.parametrize("name", ["fp8", "fp8 e5m2", "mxfp8"])
def test_every_fp8_code_with_nan_and_infinity(target, name):
    matrix, _ = random_matrix(ENCODINGS[name], (256, 33))
    codes, scales = matrix.operands.codes, matrix.operands.scales
    scales.fill_(127 if scales.dtype == torch.uint8 else 1)
    for column in (0, 32):  # In a vector, and beyond the last one.
        codes.view(torch.uint8).zero_()[:, column] = torch.arange(256)
        found = run(products.multiply_fused, target, matrix, torch.ones(1, 33))
        expected = codes[:, column].float()
        torch.testing.assert_close(found[0], expected, rtol=0, atol=0, equal_nan=True)


@each_target
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4 divided", "mxfp8"])
def test_every_byte_of_a_scale(target, name):
    """With the subnormal, negative and NaN ones, and those of MXFP8 at both ends of float32."""
    matrix, weights = with_every_scale(name)
    x = torch.eye(weights.shape[1])
    for kernel in (products.multiply_fused, products.multiply_expanded):
        found = run(kernel, target, matrix, x)
        torch.testing.assert_close(found, weights.T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["gptq act-order", "int4 act-order"])
@pytest.mark.parametrize("group", [-1, 1 << 30])
def test_a_wrong_group_reads_nothing_outside(name, group):
    """The readers refuse such a checkpoint, but they check each matrix only once."""
    matrix, value = random_matrix(ENCODINGS[name], (256, 256), place=guarded)
    groups, x = matrix.operands.groups, torch.randn(1, 256)
    groups[groups == groups.max()] = group  # It counts as the last one.
    right = value if matrix.encoding.rows_are_inputs else value.T
    for kernel in (products.multiply_fused, products.multiply_expanded):
        assert_rounding_alone(run(kernel, TARGETS[0], matrix, x), x, right)
