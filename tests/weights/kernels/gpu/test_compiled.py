"""The Triton kernels, compiled down to machine code for a T4 and an H100. They are not run."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from layerfeed.weights.kernels.gpu.by_triton import multiply_fused, multiply_in_tiles
from tests.support.encodings import random_matrix
from tests.weights.kernels.gpu.products import ENCODINGS, task_for

triton = pytest.importorskip("triton", minversion="3.4")
T4, H100 = 75, 90
# Between them, these take every branch of the decoding function.
BRANCHES = [
    *("gptq act-order", "awq", "int4 act-order", "mxfp4", "fp8", "fp8 e5m2"),
    *("int8 asymmetric", "int8 packed", "nvfp4", "nvfp4 divided", "gptq 8-bit"),
]


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Makes each launch compile for that card and do no more. Returns what the launches gave."""
    from triton.backends.compiler import GPUTarget

    from layerfeed.weights.kernels.gpu import programs

    compiled = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def only_compile(run, *args, **options):
        compiled.append(run(*args, **options | {"warmup": True}))

    for kernel in (programs.multiply, programs.expand):
        monkeypatch.setattr(kernel, "run", partial(only_compile, kernel.run))
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))

    def choose(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        return compiled

    return choose


def launch(kernel, name, dtype, tokens=1, outputs=256, inputs=2048):
    transposed = not ENCODINGS[name].rows_are_inputs
    matrix, _ = random_matrix(
        ENCODINGS[name], (outputs, inputs) if transposed else (inputs, outputs)
    )
    x = torch.zeros(tokens, inputs, dtype=dtype)
    kernel(task_for(x, matrix, transposed=transposed))


@pytest.mark.parametrize("name", BRANCHES)
@pytest.mark.parametrize(("card", "dtype"), [(T4, torch.bfloat16), (H100, torch.float16)], ids=str)
def test_they_compile_and_load_whole_vectors(compile_for, card, dtype, name):
    compiled = compile_for(card)
    for kernel in (multiply_fused, multiply_in_tiles):
        launch(kernel, name, dtype, outputs=128)
    assert [each.name for each in compiled] == ["multiply", "expand"]
    for each in compiled:
        assert each.asm["cubin"]
        assert f".target sm_{card}" in each.asm["ptx"]
        assert "ld.global.v4.b32" in each.asm["ptx"]
        assert "atom." not in each.asm["ptx"]
        assert each.metadata.shared <= 48 << 10
    assert "st.global.v4.b32" in compiled[1].asm["ptx"]


@pytest.mark.parametrize("name", ["gptq", "int4"])
def test_one_compilation_serves_every_size(compile_for, name):
    compiled = compile_for(T4)
    for kernel in (multiply_fused, multiply_in_tiles):
        for tokens, outputs, inputs in [(1, 128, 2048), (3, 384, 2048), (8, 128, 4096)]:
            launch(kernel, name, torch.float32, tokens, outputs, inputs)
    assert len({each.hash for each in compiled}) == 2


def test_one_compilation_serves_a_global_scale_at_any_address(compile_for):
    compiled = compile_for(T4)
    for offset in (0, 1):
        matrix, _ = random_matrix(ENCODINGS["nvfp4"], (128, 2048))
        matrix.operands = matrix.operands._replace(global_scale=torch.ones(2)[offset])
        multiply_fused(task_for(torch.zeros(1, 2048), matrix, transposed=True))
    first, second = compiled
    assert first.hash == second.hash
