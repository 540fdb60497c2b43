"""Compiling for each instruction set, keeping the result, and doing without."""

import re
import sys

import pytest
import torch
from llvmlite import binding

from layerfeed.common.hooks import warn_once
from layerfeed.weights.kernels import cpu
from layerfeed.weights.kernels.cpu import by_columns, by_rows, calls, compiler, products, target
from layerfeed.weights.kernels.cpu.target import AVX2, AVX512, PORTABLE
from tests.support.checkpoints import IDS, reference
from tests.support.encodings import USUAL
from tests.support.quantized import write_fp8
from tests.weights.kernels.products import kernels_used


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = write_fp8(tmp_path_factory.mktemp("fp8"))
    with torch.no_grad():
        return folder, reference(folder, dtype=torch.float32)(IDS[:1, :1]).logits


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Call it to forget what this process has compiled and said. The cache starts empty."""

    def forget():
        for function in (calls.function, products._plan, warn_once):
            function.cache_clear()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget()
    yield forget
    forget()


@pytest.fixture
def compilations(monkeypatch):
    sources, optimized = [], compiler.optimized

    def note(source, machine):
        sources.append(source)
        return optimized(source, machine)

    monkeypatch.setattr(compiler, "optimized", note)
    return sources


def one_token(stream, fp8, kernel):
    folder, expected = fp8
    model = stream(folder, dtype="float32")
    logits = model(IDS[:1, :1]).logits
    torch.testing.assert_close(logits, expected)
    assert kernels_used(model).keys() == {kernel}
    return logits


def assembly(for_target, triple, name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    encoding = USUAL[name]
    if encoding.rows_are_inputs:
        source = compiler.source_of(for_target, by_columns.multiply, encoding, 1, 2)
    else:
        source = compiler.source_of(for_target, by_rows.multiply, encoding, 32, 1, 2)
    machine = compiler.machine_for(for_target, triple)
    return machine.emit_assembly(compiler.optimized(source, machine))


def test_a_second_run_compiles_nothing(stream, fp8, new_run, compilations, tmp_path):
    first = one_token(stream, fp8, "fused")
    files = list((tmp_path / "layerfeed" / "kernels-1").iterdir())
    assert len(files) == len(compilations) > 0
    new_run()
    assert torch.equal(one_token(stream, fp8, "fused"), first)
    assert len(compilations) == len(files)

    for file in files:
        file.write_bytes(file.read_bytes()[:-40])
    new_run()
    assert torch.equal(one_token(stream, fp8, "fused"), first)
    assert len(compilations) == 2 * len(files)


def test_a_cache_that_cannot_be_written(stream, fp8, new_run, tmp_path, caplog):
    (tmp_path / "layerfeed").write_text("A file is in the way.")
    one_token(stream, fp8, "fused")
    assert caplog.text.count("Compiled kernels cannot be kept") == 1


@pytest.mark.parametrize("cause", ["no llvmlite", "no executable memory", "an old CPU"])
def test_the_plain_path_runs_with_one_notice(stream, fp8, new_run, monkeypatch, caplog, cause):
    def refuse():
        raise PermissionError("cannot allocate executable memory")

    if cause == "no llvmlite":
        monkeypatch.setitem(sys.modules, "llvmlite", None)
        for name in ("products", "by_columns", "decoder", "emitter"):
            monkeypatch.delitem(sys.modules, f"{cpu.__name__}.{name}")
            monkeypatch.delattr(cpu, name)
    elif cause == "no executable memory":
        monkeypatch.setattr(binding, "check_jit_execution", refuse)
    else:
        monkeypatch.setattr(target, "target_here", lambda: None)
    for _ in range(2):
        one_token(stream, fp8, "the plain path")
    (notice,) = (record.message for record in caplog.records if record.name == "layerfeed")
    assert ("AVX2" if cause == "an old CPU" else "reinstall llvmlite") in notice


@pytest.mark.parametrize("name", ["nf4", "gptq", "fp8"])
def test_each_instruction_set_gets_vector_code(name):
    assert re.search(r"vfmadd\d+ps.*%zmm", assembly(AVX512, "x86_64-unknown-linux-gnu", name))
    narrow = assembly(AVX2, "x86_64-pc-windows-msvc", name)
    assert re.search(r"vfmadd\d+ps.*%ymm", narrow)
    assert "%zmm" not in narrow


@pytest.mark.parametrize("name", USUAL)
def test_the_portable_code_compiles_for_arm(name):
    code = assembly(PORTABLE, "aarch64-unknown-linux-gnu", name)
    assert "fmla\tv" in code
    assert "\tbl" not in code  # It calls no library, which the loader would have to find.


@pytest.mark.parametrize("name", ["nf4", "gptq", "fp8", "nvfp4"])
def test_the_code_for_macos_and_windows_calls_no_library(name):
    for_macos = assembly(PORTABLE, "arm64-apple-darwin", name)
    assert "fmla.4s" in for_macos
    assert "\tbl" not in for_macos
    assert "\tcall" not in assembly(AVX2, "x86_64-pc-windows-msvc", name)
