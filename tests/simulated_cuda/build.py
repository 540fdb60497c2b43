"""Compiles the simulator against the installed torch, once for each version of either."""

import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

TORCH_VERSION = "2.13"  # It implements C++ interfaces that change with each release.
SOURCES = Path(__file__).with_name("native")
BUILT = Path(__file__).parents[2] / "build" / "simulated_cuda"


class UnavailableError(Exception):
    """The simulator cannot work on this machine. The message says why."""


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def torch_build():
    """The contents of `torch.version`, without importing torch."""
    return runpy.run_path(str(torch_folder() / "version.py"))


def is_cpu_only(about):
    return not any(about.get(backend) for backend in ("cuda", "hip", "xpu"))


def check_can_build(about, compiler):
    version = about["__version__"]
    if sys.platform != "linux":
        raise UnavailableError("it needs Linux")
    if not is_cpu_only(about):
        raise UnavailableError(f"it needs a CPU-only build of torch, and {version} is not one")
    if not version.startswith(f"{TORCH_VERSION}."):
        raise UnavailableError(f"it needs torch {TORCH_VERSION}, and this is {version}")
    if not shutil.which(compiler):
        raise UnavailableError(f"it needs a C++ compiler, and {compiler} is not on PATH")


def build_library():
    """The path of the shared library."""
    about, torch, compiler = torch_build(), torch_folder(), os.environ.get("CXX", "g++")
    check_can_build(about, compiler)
    digest = hashlib.sha256(f"{torch} {about['git_version']}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = BUILT / f"{digest.hexdigest()[:16]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILT / "lock"):
        if not library.exists():
            compile_library(compiler, torch, BUILT / "unfinished.so").replace(library)
    return library


def compile_library(compiler, torch, path):
    command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
    command += [SOURCES / "exports.cpp", "-o", path]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UnavailableError(f"{compiler} could not compile it:\n{done.stderr[-3000:]}")
    return path
