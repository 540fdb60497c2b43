"""The products by panels. Each is always compiled, and run if the CPU has its instructions."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding

from layerfeed.common.hooks import warn_once
from layerfeed.weights.kernels.cpu import calls, compiler, entry
from layerfeed.weights.kernels.cpu.panels import call, product
from layerfeed.weights.kernels.cpu.target import (
    AMX,
    AVX2,
    AVX512,
    BF16,
    has_instructions,
    target_here,
)
from layerfeed.weights.kernels.matrix import TILE_ON_CPU, Case, Task
from layerfeed.weights.kernels.table import KERNELS
from tests.support.encodings import QUANTIZED, possible_shape, random_matrix, with_every_scale
from tests.support.quantized import write_fp8
from tests.weights.kernels.cpu.guard_pages import guarded, guarded_zeros
from tests.weights.kernels.products import kernels_used

INSTRUCTIONS = {AMX: "amx-bf16", BF16: "avx512bf16"}
RUNNABLE = [
    t for t, name in INSTRUCTIONS.items() if target_here() is AVX512 and has_instructions(name)
]


def needs(target):
    return pytest.mark.skipif(target not in RUNNABLE, reason=f"This CPU has no {target.name}.")


each_target = pytest.mark.parametrize(
    "target", [pytest.param(each, id=each.name, marks=needs(each)) for each in INSTRUCTIONS]
)
sides = st.integers(1, 1200) | st.sampled_from([32, 128, 1024, 1064])
IDS = torch.arange(3, 20)[None]


def multiply(target, matrix, x, keeps_sums=True, tile_size=1 << 20):
    """What an earlier product left in the tile must not matter, even if it reads as NaN."""
    case = Case("cpu", matrix.encoding, True, True, len(x), x.dtype, x.dtype)
    tile = torch.full((tile_size,), 255, dtype=torch.uint8)
    return call.multiply(
        target, Task(x, matrix, case, guarded(tile) if tile_size else tile, keeps_sums)
    )


def as_multiplied(matrix, value):
    return value if matrix.encoding.rows_are_inputs else value.T


@pytest.fixture
def guarded_buffers(monkeypatch):
    """Each buffer that the product allocates ends at a guard page."""

    def new_empty(like, size, dtype=None):
        empty = torch.empty(size, dtype=dtype or like.dtype)
        empty.view(torch.uint8).fill_(255)
        return guarded(empty)

    monkeypatch.setattr(calls, "zeros", guarded_zeros)
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@each_target
@pytest.mark.parametrize("name", QUANTIZED)
def test_any_shape_alignment_and_scale(target, guarded_buffers, name):
    @settings(max_examples=12, deadline=None, derandomize=True, database=None)
    @given(
        shape=st.tuples(sides, sides),
        tokens=st.sampled_from([5, 16, 17, 41, 70]),
        gap=st.sampled_from([0, 0, None, 1, 3]),
        exponent=st.sampled_from([0, -80, -14, 13, 100]),
        tile_size=st.sampled_from([0, 200 << 10]),
    )
    def check(shape, tokens, gap, exponent, tile_size):
        shape, place = possible_shape(QUANTIZED[name], *shape), partial(guarded, gap=gap)
        matrix, value = random_matrix(
            QUANTIZED[name], shape, exponent=exponent, seed=shape[0], place=place
        )
        right = as_multiplied(matrix, value)
        x = torch.randn(tokens, len(right), generator=torch.Generator().manual_seed(0)).bfloat16()
        found = multiply(target, matrix, x, tile_size=tile_size)
        assert found.shape == (tokens, right.shape[1])
        # Each weight is rounded to bfloat16, which moves it by at most 2 ** -8 of its size.
        sizes = x.double().abs() @ right.abs().clamp(min=right.abs().mean() / 8)
        assert ((found - x.double() @ right).abs() <= 2**-8 * sizes).all()

    check()


@each_target
@pytest.mark.parametrize("name", ["mxfp4", "gptq", "gptq act-order", "awq"])
def test_each_weight_is_rounded_to_nearest(target, name):
    matrix, value = random_matrix(QUANTIZED[name], (1064, 1064), exponent=-5)
    found = multiply(target, matrix, torch.eye(1064, dtype=torch.bfloat16))
    assert torch.equal(found, as_multiplied(matrix, value).bfloat16().float())


@each_target
@pytest.mark.parametrize("name", ["nvfp4 divided", "mxfp8"])
def test_every_byte_of_a_scale(target, name):
    """The CPU's bfloat16 instructions take subnormal numbers for zero."""
    matrix, weights = with_every_scale(name)
    found = multiply(target, matrix, torch.eye(weights.shape[1], dtype=torch.bfloat16))
    expected, tiny = weights.T.bfloat16().float(), torch.finfo(torch.bfloat16).tiny
    torch.testing.assert_close(found, expected, rtol=0, atol=tiny, equal_nan=True)


@each_target
@pytest.mark.parametrize("name", ["nf4", "gptq act-order", "awq"])
def test_threads_and_the_results_dtype_change_no_sum(target, monkeypatch, name):
    matrix, _ = random_matrix(QUANTIZED[name], (1024, 1024))
    x = torch.randn(1024, 20).bfloat16().T
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    sums = multiply(target, matrix, x.contiguous())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(multiply(target, matrix, x), sums)
    assert torch.equal(multiply(target, matrix, x, keeps_sums=False), sums.bfloat16())


@each_target
@pytest.mark.parametrize(
    ("shape", "tokens", "threads"),
    [((64, 8200), 490, 2), ((5003, 32), 512, 2), ((5008, 32), 17, 2), ((8192, 64), 512, 40)],
    ids=["many inputs", "ragged outputs", "ragged tokens", "many threads"],
)
def test_it_takes_one_copy_of_the_input_and_its_result(target, monkeypatch, shape, tokens, threads):
    matrix, value = random_matrix(QUANTIZED["int8"], shape)
    x = torch.randn(tokens, shape[1]).bfloat16()
    case = Case("cpu", matrix.encoding, True, True, tokens, x.dtype, x.dtype)
    task = Task(x, matrix, case, guarded(torch.zeros(TILE_ON_CPU, dtype=torch.uint8)), True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = call.multiply(target, task)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert peak - found.nbytes <= x.nbytes + min(x.nbytes + 4096, 3 << 20)
    assert found._base is None  # A view made without gradients cannot be changed in place later.
    right, sizes = x.double() @ value.T, x.double().abs() @ value.T.abs()
    assert ((found - right).abs() <= 2**-8 * sizes).all()


@each_target
def test_an_input_at_an_odd_place_in_its_storage(target):
    matrix, _ = random_matrix(QUANTIZED["nf4"], (64, 64))
    x = torch.randn(16 * 64 + 1).bfloat16()[1:].view(16, 64)
    assert torch.equal(multiply(target, matrix, x), multiply(target, matrix, x.clone()))


@each_target
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_model_uses_it(target, stream, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(entry, "has_instructions", {INSTRUCTIONS[target]}.__contains__)
    assert kernels_of_a_prompt(stream, tmp_path, budget) == {target.name}


@needs(BF16)
@pytest.mark.parametrize("notice", ["this CPU's AMX", "`cpu._init_amx`"])
def test_amx_that_is_refused_gives_way_with_a_notice(stream, tmp_path, monkeypatch, caplog, notice):
    warn_once.cache_clear()
    call._ask_for_amx.cache_clear()
    monkeypatch.setattr(entry, "has_instructions", lambda _: True)
    if notice == "this CPU's AMX":
        monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    else:
        monkeypatch.delattr(torch.cpu, "_init_amx")
    assert kernels_of_a_prompt(stream, tmp_path, "auto") == {BF16.name}
    assert [notice in each for each in caplog.messages if "AMX" in each] == [True]


def kernels_of_a_prompt(stream, tmp_path, budget):
    folder = write_fp8(tmp_path)
    exact = stream(folder, dtype="bfloat16", exact=True)(IDS).logits
    model = stream(folder, dtype="bfloat16", host_memory=budget)
    torch.testing.assert_close(model(IDS).logits, exact, rtol=0, atol=exact.abs().max() / 50)
    return set(kernels_used(model))


@pytest.mark.parametrize("target", INSTRUCTIONS, ids=lambda target: target.name)
def test_which_products_it_takes(monkeypatch, target):
    (suits,) = (kernel.supports for kernel in KERNELS if kernel.name == target.name)
    case = Case("cpu", QUANTIZED["nf4"], True, True, 8, torch.bfloat16, torch.bfloat16)
    monkeypatch.setattr(entry, "has_instructions", {INSTRUCTIONS[target]}.__contains__)
    monkeypatch.setattr(entry, "target_here", lambda: AVX512)
    assert all(suits(case._replace(tokens=tokens)) for tokens in (7, 512))
    for other in (
        {"tokens": 6},
        {"tokens": 513},
        {"transposed": False},
        {"is_quantized": False},
        {"dtype": torch.float16, "tile_dtype": torch.float16},
    ):
        assert not suits(case._replace(**other))
    monkeypatch.setattr(entry, "target_here", lambda: AVX2)
    assert not suits(case)
    monkeypatch.setattr(entry, "target_here", lambda: AVX512)
    monkeypatch.setattr(entry, "has_instructions", lambda _: False)
    assert not suits(case)


@pytest.mark.parametrize("name", ["nf4", "gptq", "awq", "nvfp4", "gptq 8-bit"])
@pytest.mark.parametrize(
    ("target", "word"), [(AMX, "tdpbf16ps"), (BF16, "vdpbf16ps")], ids=["AMX", "BF16"]
)
def test_it_compiles_to_its_instructions(target, word, name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = compiler.source_of(target, product.multiply, QUANTIZED[name], 64, 2, "bfloat16")
    machine = compiler.machine_for(target, "x86_64-unknown-linux-gnu")
    code = machine.emit_assembly(compiler.optimized(source, machine))
    assert code.count(word) == (
        4 if target is AMX else 16 if QUANTIZED[name].rows_are_inputs else 32
    )
    assert "\tcall" not in code  # It calls no library, which the loader would have to find.
