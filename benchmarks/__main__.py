"""Every benchmark that needs no GPU, one after another, with a log for each.

The logs are kept by commit, so a run that was interrupted goes on where it stopped. Arguments
choose the benchmarks that begin with them, as in `python -m benchmarks serving "quantized disk"`.
"""

import subprocess
import sys
import time

from benchmarks import harness

# A script, and any part of it that is long enough to be run apart.
BENCHMARKS = (
    *("serving", "local_disk", "scaling", "s3_link", "s3_reading", "disk_cache", "packing"),
    *("llama_cpp bf16", "llama_cpp 4bit", "kernels", "host_time", "plain_cpu"),
    *("quantized disk", "quantized ram", "quantized s3"),
    *("quantizing link formats memory", "quantizing perplexity"),
    *("experts routing", "experts guessing guessing-light"),
    *("speculation disk", "speculation link", "speculation per-pass", "speculation experts"),
    *("engine", "batch", "finetuning link", "finetuning disk --rounds 1", "finetuning large"),
    *("planning", "soak", "opening", "large_models", "gpu_quantized"),
)


def run(name: str, commit: str) -> bool:
    """Whether the benchmark has run to its end at this commit, now or earlier."""
    log = harness.WORK / "results" / commit / f"{name.replace(' ', '_')}.txt"
    print(f"\n== {name}", flush=True)
    if not log.exists():
        began = time.perf_counter()
        script, *arguments = name.split()
        command = [sys.executable, "-m", f"benchmarks.{script}", *arguments]
        done = subprocess.run(command, cwd=harness.ROOT, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            print(done.stdout, flush=True)
            return False
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(f"{done.stdout}It took {time.perf_counter() - began:.0f} s.\n")
    print(log.read_text(), flush=True)
    return True


def main(beginnings: list[str]) -> None:
    names = []
    for beginning in beginnings or [""]:
        chosen = [name for name in BENCHMARKS if name.startswith(beginning)]
        if not chosen:
            raise SystemExit(f"None begins with {beginning!r}. They are: {', '.join(BENCHMARKS)}.")
        names += chosen
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.check_output(describe, cwd=harness.ROOT, text=True).strip()
    if commit.endswith("-dirty"):
        raise SystemExit("Commit your changes first, since the figures are kept by commit.")
    failed = [name for name in names if not run(name, commit)]
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
