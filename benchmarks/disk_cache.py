"""SmolLM2-360M from MinIO with half of it cached on disk: traffic, and the size of the cache."""

import contextlib
import tempfile
import threading
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

BUDGET = 360_000_000


def ours(url: str, cache_dir: str) -> dict[str, Any]:
    from layerfeed import AutoModel

    options = {"host_memory": "100MB", "disk_cache": BUDGET, "cache_dir": cache_dir}
    return decode(AutoModel.from_pretrained(url, device="cpu", **options), 12)


def watch(folder: str, sizes: list[int], stop: threading.Event) -> None:
    while not stop.wait(0.05):
        with contextlib.suppress(FileNotFoundError):  # A file was renamed meanwhile.
            sizes.append(sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*")))


def main() -> None:
    harness.describe_machine()
    sizes: list[int] = []
    stop = threading.Event()
    with (
        harness.minio() as server,
        harness.shaped(server, 400e6) as link,
        tempfile.TemporaryDirectory(dir=harness.WORK) as cache_dir,
    ):
        url = server.upload(harness.smollm("360M"))
        threading.Thread(target=watch, args=(cache_dir, sizes, stop), daemon=True).start()
        run = run_apart(ours, url, cache_dir)
        stop.set()
    per_token = link.bytes_between(run["done"][1], run["done"][-1]) / (len(run["done"]) - 2)
    report("layerfeed", f"{seconds_per_token(run):.2f} s/token")
    report(
        "  from the bucket, per token", f"{per_token / 1e6:.0f} MB", "390 MB", per_token <= 390e6
    )
    report(
        "  the cache at its largest", f"{max(sizes) / 1e6:.1f} MB", "360 MB", max(sizes) <= BUDGET
    )


if __name__ == "__main__":
    main()
