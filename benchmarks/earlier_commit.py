"""This checkout beside an earlier commit, in turns: `python -m benchmarks.earlier_commit REV`."""

import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness, local_disk, s3_link
from benchmarks.harness import decode, report, run_apart, seconds_per_token

ROUNDS = 5


def in_ram(folder: str) -> dict[str, Any]:
    """Nothing is read, so this shows the cost of layerfeed's own Python."""
    from layerfeed import AutoModel

    return decode(AutoModel.from_pretrained(folder, device="cpu"), 100)


def export(commit: str, folder: Path) -> Path:
    archive = folder / "source.tar"
    subprocess.run(["git", "archive", "-o", archive, commit, "src"], cwd=harness.ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    return folder / "src"


def importing_from(source: Path) -> str:
    return (
        f"import sys; sys.path.insert(0, {str(source)!r}); import layerfeed\n"
        f"assert layerfeed.__file__.startswith({str(source)!r})"
    )


def compare(name: str, sources: list[Path], contender: Callable[..., Any], model: Any) -> None:
    seconds: dict[Path, list[float]] = {source: [] for source in sources}
    texts = set()
    for number in range(ROUNDS):
        for source in reversed(sources) if number % 2 else sources:
            run = run_apart(contender, model, setup=importing_from(source))
            seconds[source].append(seconds_per_token(run))
            texts.add(tuple(run["tokens"]))
    if len(texts) > 1:
        raise SystemExit(f"{name}: the tokens differ between runs.")

    for side, times in zip(("earlier", "now"), seconds.values(), strict=True):
        spread = f"{min(times):.4f} to {max(times):.4f}"
        report(f"{name}, {side}", f"{statistics.median(times):.4f} s/token ({spread})")
    earlier, now = map(statistics.median, seconds.values())
    report("  time now, against earlier", f"{now / earlier:.3f}x", "1.05x", now <= 1.05 * earlier)


def main(commit: str) -> None:
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        sources = [export(commit, Path(folder)), harness.ROOT / "src"]
        compare("local disk", sources, local_disk.ours, harness.smollm("1.7B"))
        with harness.minio() as server, harness.shaped(server, s3_link.RATE):
            compare("S3", sources, s3_link.ours, server.upload(harness.smollm("360M")))
        compare("in RAM", sources, in_ram, harness.smollm("135M"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit("Name the commit, as in: python -m benchmarks.earlier_commit HEAD~3")
    main(sys.argv[1])
