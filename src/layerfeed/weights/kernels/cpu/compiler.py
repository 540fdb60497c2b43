"""Compiling generated functions with the LLVM in llvmlite, and keeping the result on disk."""

import contextlib
import ctypes
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import xxhash
from llvmlite import binding, ir

from layerfeed.common.hooks import warn_once
from layerfeed.storage.cache.folder import default_cache_dir
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.target import Target

_NAME = "kernel"
_FOLDER = "kernels-1"  # The number is the version of the files' format.
_DIGEST_BYTES = 16
_lock = threading.Lock()  # LLVM's one context is not for several threads.


class Compiled:
    """A function in executable memory, which lasts as long as this does.

    `call` gives up the GIL. `call_briefly` keeps it, for work that takes less than getting it back.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.address: int = engine.get_function_address(_NAME)
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
        self.call_briefly = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self.address)


def source_of(target: Target, write: Callable[..., None], *settings: object) -> str:
    """The IR of the function that `write(emit, *settings)` generates."""
    module = ir.Module()
    emit = Function(module, _NAME, target)
    write(emit, *settings)
    emit.finish()
    return str(module)


def load(target: Target, source: str) -> Compiled:
    """Compile a function for this machine, unless the cache has it."""
    with _lock:
        binding.check_jit_execution()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        triple = binding.get_process_triple()
        machine = machine_for(target, triple)
        identity = repr((source, target, triple, llvmlite.__version__, binding.llvm_version_info))
        path = default_cache_dir() / _FOLDER / xxhash.xxh128_hexdigest(identity.encode())
        code = _read(path)
        if code is None:
            code = machine.emit_object(optimized(source, machine))
            _write(path, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return Compiled(engine)


def machine_for(target: Target, triple: str) -> Any:
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
    )


def optimized(source: str, machine: Any) -> Any:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # The generators have vectorized and unrolled all that gains by it.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _read(path: Path) -> bytes | None:
    """A file has a digest and then the object code. A damaged one would crash the process."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == xxhash.xxh128_digest(code):
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            whole = Path(folder, path.name)
            whole.write_bytes(xxhash.xxh128_digest(code) + code)
            whole.replace(path)
    except OSError as error:
        warn_once(
            f"Compiled kernels cannot be kept in {path.parent} ({error.strerror}), so each run "
            "compiles them again. Set XDG_CACHE_HOME to a folder that can be written."
        )
