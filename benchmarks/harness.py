"""What the benchmarks share. Each contender runs in a process of its own."""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.shaped_link import ShapedLink

ROOT = Path(__file__).parent.parent
WORK = Path(os.environ.get("LAYERFEED_BENCH_DIR", "~/.cache/layerfeed-benchmarks")).expanduser()
PEERS = (
    "airllm==4.0.0 accelerate runai-model-streamer runai-model-streamer-s3 s3fs psutil zipnn gguf"
)
SMOLLM_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "model.safetensors"),
)
PROMPT_IDS = [504, 3575, 282, 4649, 314]


def smollm(size: str) -> Path:
    folder = WORK / f"SmolLM2-{size}-Instruct"
    if not (folder / "model.safetensors").exists():
        from huggingface_hub import hf_hub_download

        for name in SMOLLM_FILES:  # By name, since a mirror of the Hub may have no listing.
            hf_hub_download(f"HuggingFaceTB/{folder.name}", name, local_dir=folder)
    return folder


def peer_python(name: str = "peers", packages: str = PEERS) -> str:
    """The peers get an environment of their own, with the same torch."""
    python = WORK / name / "bin" / "python"
    if not python.exists():
        torch = "torch==" + importlib.metadata.version("torch").partition("+")[0]
        subprocess.run([sys.executable, "-m", "venv", WORK / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", torch, *packages.split()], check=True)
    return str(python)


def run_apart(
    contender: Callable[..., Any],
    *arguments: Any,
    peer: bool = False,
    python: str = sys.executable,
    setup: str = "",
    timeout: float | None = None,
) -> Any:
    """Call a function in a new process, after the statements in `setup`, and return its result."""
    module = sys.modules[contender.__module__].__spec__.name  # type: ignore[union-attr]
    code = (
        f"{setup}\nimport json, sys, {module} as m; "
        f"print('\\n' + json.dumps(m.{contender.__name__}(*json.load(sys.stdin))))"
    )
    command = [peer_python() if peer else python, "-c", code]
    given = json.dumps(arguments, default=str)
    done = subprocess.run(
        command, input=given, cwd=ROOT, capture_output=True, text=True, timeout=timeout, check=False
    )
    if done.returncode:
        raise SystemExit(f"{contender.__name__} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def run_parts(parts: dict[str, Callable[..., None]], *arguments: Any) -> None:
    """Those that the command line names, or else all."""
    for name in sys.argv[1:] or parts:
        parts[name](*arguments)


def peak_rss() -> int:
    """Not from getrusage, which would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def empty_page_cache(*folders: str | Path) -> None:
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode(
    model: Any,
    count: int,
    after_token: Callable[[], None] = lambda: None,
    prompt: list[int] = PROMPT_IDS,
) -> dict[str, Any]:
    """Greedy tokens, with when each was done and when `after_token` had returned."""
    import torch

    done, resumed = [], []

    def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores.sum().item()  # Waits for a GPU.
        done.append(time.time())
        after_token()
        resumed.append(time.time())
        return scores

    ids = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    tokens = model.generate(ids, logits_processor=[note], use_cache=True, **options)
    return {"tokens": tokens[0].tolist(), "done": done, "resumed": resumed}


def seconds_per_token(run: dict[str, Any], *, count_pauses: bool = True) -> float:
    """Without the prefill and the token after it."""
    starts = run["done" if count_pauses else "resumed"][1:-1]
    return (sum(run["done"][2:]) - sum(starts)) / len(starts)


@contextlib.contextmanager
def minio(*, tls: bool = False) -> Iterator[Any]:
    """A server on loopback, with the environment pointing at it."""
    import trustme

    from tests.support.s3_server import KEY, SECRET, S3Server

    if not shutil.which("minio"):
        raise SystemExit("This benchmark needs `minio` on PATH (conda-forge: minio-server).")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    WORK.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA() if tls else None
    with tempfile.TemporaryDirectory(dir=WORK) as folder, S3Server(folder, authority) as server:
        if tls:
            os.environ["AWS_CA_BUNDLE"] = server.bundle
        os.environ.update(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL=server.url,
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        yield server


@contextlib.contextmanager
def shaped(server: Any, rate: float, connection_rate: float = 50e6) -> Iterator[ShapedLink]:
    """Put a link with 30 ms of latency between the contenders and the server."""
    with ShapedLink(server.port, rate, connection_rate, 0.03) as link:
        os.environ["AWS_ENDPOINT_URL"] = link.url
        yield link
    os.environ["AWS_ENDPOINT_URL"] = server.url


def describe_machine() -> None:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = [line.partition(": ")[2] for line in info.splitlines() if "model name" in line]
    bf16 = "with" if "bf16" in info else "without"
    versions = ", ".join(f"{n} {importlib.metadata.version(n)}" for n in ("torch", "transformers"))
    print(
        f"{os.cpu_count()} cores of {(names or [platform.machine()])[0]}, {bf16} bf16; {versions}"
    )


def report(name: str, figure: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else f"{'meets' if met else 'MISSES'} {target}"
    print(f"{name:<51} {figure:<29} {verdict}".rstrip(), flush=True)
