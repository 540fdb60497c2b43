"""The largest published models at full depth, as sparse files: opening them, and what they need."""

import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import report, run_apart
from benchmarks.published import MODELS, published, write_published
from benchmarks.shaped_link import ShapedLink
from tests.support.file_server import FileServer, Request, Response, file_response

# Its size, its header's length and its header. The rest is for the config and the index.
REQUESTS_PER_SHARD, OTHER_REQUESTS = 3, 20


class SparseServer(FileServer):
    """It notes every request, and answers HEAD without reading the file."""

    def respond(self, request: Request) -> Response:
        path = self.folder / request.path.lstrip("/")
        if request.method != "HEAD" or not path.is_file():
            return super().respond(request)
        version = file_response(path, range(1)).headers["ETag"]
        return Response(200, {"ETag": version, "Content-Length": path.stat().st_size})


def open_once(url: str) -> tuple[float, int]:
    from transformers import Kimi_K25ForConditionalGeneration  # noqa: F401 (imports are not timed)

    from layerfeed import AutoModel

    began = time.perf_counter()
    AutoModel.from_pretrained(url, device="cpu", host_memory="1GB")
    return time.perf_counter() - began, harness.peak_rss()


def opening() -> None:
    """Kimi K2.5 through a link of 100 MB/s and 30 ms."""
    checkpoint = published("Kimi-K2.5")
    shards = len(checkpoint.shards)
    matrices = sum(name.endswith("weight_packed") for name in checkpoint.tensors)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        size = checkpoint.write(Path(folder))
        with (
            SparseServer(Path(folder)) as server,
            ShapedLink(server.port, 100e6, 50e6, 0.03) as link,
        ):
            seconds, peak = run_apart(open_once, link.url)
    report(f"Kimi K2.5, {size / 1e9:.0f} GB", f"{shards} shards, {matrices:,} packed matrices")
    requests = len(server.requests)
    most = REQUESTS_PER_SHARD * shards + OTHER_REQUESTS
    figure = f"{requests:,}, {requests / shards:.1f} a shard"
    report("  requests", figure, f"{most}, by the shards", requests <= most)
    report("  read", f"{link.bytes_between(0, time.time()) / 1e6:.0f} MB")
    report("  time to open", f"{seconds:.1f} s", "60 s", seconds < 60)
    report("  peak RSS", f"{peak / 1e9:.2f} GB")


def plan_at_the_least(folder: str) -> tuple[int, int, int]:
    import layerfeed

    plan = layerfeed.plan(folder, device="cpu", host_memory="min")
    return plan.least_host_memory, plan.bytes_per_token, harness.peak_rss()


def table() -> None:
    """The rows of docs/large-models.md."""
    print("| Model | Format | Size | Least memory | Bytes a token | Peak RSS of `plan` |")
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
            size = write_published(Path(folder), name)
            least, per_token, peak = run_apart(plan_at_the_least, folder)
        figures = f"{size / 1e9:,.0f} GB | {least / 1e6:.0f} MB | {per_token / 1e9:.1f} GB"
        print(f"| {name} | {model.format} | {figures} | {peak / 1e9:.1f} GB |", flush=True)


def main() -> None:
    harness.describe_machine()
    harness.WORK.mkdir(parents=True, exist_ok=True)
    harness.run_parts({"opening": opening, "table": table})


if __name__ == "__main__":
    main()
