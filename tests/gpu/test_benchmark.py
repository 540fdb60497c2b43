"""A tiny run of the GPU benchmark, so that it works on the day that there is hardware."""

import os
import re
import subprocess
import sys
import time

import pytest

from benchmarks import gpu, harness
from benchmarks.gpu_quantized import FORMATS, LIBRARIES
from tests import simulated_cuda

ROWS = ["raw copy", "logits against", "against the raw copy", "layerfeed against it"]
ROWS += [f"{who} from {where}" for who in ("layerfeed", "accelerate") for where in ("RAM", "disk")]
ROWS += [f"{name}, 1 token" for name in FORMATS.keys() - LIBRARIES.keys()]
ROWS += ["fine-tuning a loaded model", "fine-tuning from RAM", "reads of the model a step"]


@pytest.mark.timeout(gpu.ALL_SECONDS + 60)
def test_a_tiny_run_without_s3fs_or_zstandard(tmp_path):
    for name in ("s3fs", "zstandard"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    runner = ["tests.simulated_cuda"] if simulated_cuda.is_loaded() else []
    done = subprocess.run(
        [sys.executable, "-m", *runner, "benchmarks.gpu", "--tiny"],
        cwd=harness.ROOT,
        env=os.environ | {"LAYERFEED_BENCH_DIR": str(tmp_path / "work"), "PYTHONPATH": tmp_path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(row in done.stdout for row in ROWS)
    assert "skipped" not in done.stdout
    has_speeds = re.search(r"GB/s|s/token|tokens/s|meets|MISSES", done.stdout) is not None
    assert has_speeds is not simulated_cuda.is_loaded()
    assert list((tmp_path / "work").iterdir()) == []


def test_it_goes_on_after_a_failure_and_after_a_hang(capsys, monkeypatch):
    monkeypatch.setattr(simulated_cuda, "is_loaded", lambda: False)  # These parts need no device.
    run = gpu.Run(100)
    assert run.attempt("raises", 30, os.path.getsize, "no such file") is None
    assert run.attempt("hangs", 1, time.sleep, 1000) is None
    assert run.attempt("works", 30, os.path.basename, "a/b") == "b"
    assert gpu.Run(0).attempt("too late", 30, os.path.basename, "a/b") is None
    assert run.failures == 2
    printed = capsys.readouterr().out
    assert "FileNotFoundError" in printed
    assert "stopped after 1 s" in printed
