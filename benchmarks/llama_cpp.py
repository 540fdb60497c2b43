"""llama.cpp on SmolLM2-1.7B in bf16 and in 4 bits: decoding and prefill, in RAM and cold."""

import contextlib
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, empty_page_cache, report, run_apart, seconds_per_token
from benchmarks.quantized import checkpoint

ROUNDS = 3
PREFILL = list(range(1000, 1256))
_PROCESS_MADVISE, _MADV_PAGEOUT = 440, 21


def convert(folder: str, path: str) -> None:
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())["model"]
    heads, writer = config["num_attention_heads"], gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    half_head = config["hidden_size"] // heads // 2
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, and not halves.
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        new = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(new, tensor.float().numpy())
        else:
            raw = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(new, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_cold(pid: int, path: Path) -> None:
    """Mapped pages must leave the process before they can leave the page cache."""
    handle = os.pidfd_open(pid)
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if line.endswith(str(path.resolve())):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            for at in range(start, stop, 1 << 30):
                span = (ctypes.c_size_t * 2)(at, min(1 << 30, stop - at))
                if (
                    ctypes.CDLL(None).syscall(_PROCESS_MADVISE, handle, span, 1, _MADV_PAGEOUT, 0)
                    < 0
                ):
                    raise SystemExit(
                        "Paging out llama.cpp's model needs Linux 5.10 and CAP_SYS_NICE."
                    )
    os.close(handle)
    empty_page_cache(path.parent)


class Server:
    """A running `llama-server`, on loopback."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process = process
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(self, ids: list[int], count: int, *, reuse: bool) -> list[int]:
        """Exactly `count` greedy tokens. With `reuse`, it may keep the cache of the last prompt."""
        body = {"prompt": ids, "n_predict": count, "temperature": 0, "return_tokens": True}
        body |= {"cache_prompt": reuse, "ignore_eos": True}
        with self._opener.open(f"{self._url}/completion", json.dumps(body).encode()) as reply:
            return json.load(reply)["tokens"]

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            try:
                self._opener.open(f"{self._url}/health").close()
                return
            except OSError:
                time.sleep(0.5)
        raise SystemExit(f"This ended before it was ready: {self.process.args}")


@contextlib.contextmanager
def serving(path: Path, *flags: str) -> Iterator[Server]:
    from tests.support.s3_server import free_port

    port = free_port()
    command = ["llama-server", "-m", str(path), "-t", str(os.cpu_count()), *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(process, port)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()


def theirs(path: Path, *, cold: bool) -> dict[str, Any]:
    flags = ["-c", "512"]
    if cold:  # A repacked copy is not backed by the file, so it would stay in memory.
        flags.append("--no-repack")

    def next_token(ids: list[int], *, cold: bool, reuse: bool = True) -> tuple[int, float]:
        if cold:
            make_cold(server.process.pid, path)
        began = time.perf_counter()
        [token] = server.complete(ids, 1, reuse=reuse)
        return token, time.perf_counter() - began

    with serving(path, *flags) as server:
        ids, times = list(harness.PROMPT_IDS), []
        ids.append(next_token(ids, cold=False)[0])
        for _ in range(10):
            token, seconds = next_token(ids, cold=cold)
            ids, times = [*ids, token], [*times, seconds]
        _, prefill = next_token(PREFILL, cold=cold, reuse=False)
    return {"times": (statistics.median(times), prefill), "tokens": ids}


def ours(folder: str, budget: str) -> dict[str, Any]:
    import torch

    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(folder, device="cpu", host_memory=budget)
    run = decode(model, 11, lambda: empty_page_cache(folder))
    model(torch.tensor([PREFILL]), logits_to_keep=1)  # Its kernels may have to be compiled.
    empty_page_cache(folder)
    began = time.perf_counter()
    model(torch.tensor([PREFILL]), logits_to_keep=1)
    return {"times": (seconds_per_token(run), time.perf_counter() - began), "tokens": run["tokens"]}


def gguf(kind: str, size: str = "1.7B") -> Path:
    """The model in llama.cpp's own format, as "bf16" or as one of its quantizations."""
    path = harness.WORK / "gguf" / f"SmolLM2-{size}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        if kind == "bf16":
            run_apart(convert, harness.smollm(size), path, peer=True)
        else:
            command = ["llama-quantize", gguf("bf16", size), path, kind]
            subprocess.run(command, check=True, capture_output=True)
        os.sync()
    return path


def compare(kinds: list[str], names: list[str], cold_budget: str) -> dict[str, list[float]]:
    """Run the sides in turns. For each, give the median seconds of a token and of a prefill."""
    rows, tokens = defaultdict(list), {}
    for cold in [False, True] * ROUNDS:
        for kind in kinds:
            run = theirs(gguf(kind), cold=cold)
            tokens["llama.cpp"] = run["tokens"]
            rows[f"llama.cpp {kind}, {'cold' if cold else 'in RAM'}"].append(run["times"])
        for name in names:
            run = run_apart(ours, checkpoint(name), cold_budget if cold else "5GB")
            tokens["layerfeed"] = run["tokens"]
            state = f"cold, in {cold_budget}" if cold else "in RAM"
            rows[f"layerfeed {name}, {state}"].append(run["times"])
    medians = {
        name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in rows.items()
    }
    for name, (token, prefill) in medians.items():
        report(name, f"{token:.3f} s/token, {prefill:.1f} s for 256 tokens")
    if kinds == names:
        report("  the same greedy tokens", str(tokens["layerfeed"] == tokens["llama.cpp"]))
    return medians


def in_bf16() -> None:
    medians = compare(["bf16"], ["bf16"], "700MB")
    ratio = medians["layerfeed bf16, in RAM"][0] / medians["llama.cpp bf16, in RAM"][0]
    report("  our time for a token in RAM against theirs", f"{ratio:.2f}x", "1.3x", ratio <= 1.3)


def in_4_bits() -> None:
    compare(["Q4_0", "Q4_K_M"], ["NF4"], "300MB")


def main() -> None:
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        raise SystemExit("This benchmark needs `llama-server` and `llama-quantize` on PATH.")
    harness.describe_machine()
    harness.run_parts({"bf16": in_bf16, "4bit": in_4_bits})


if __name__ == "__main__":
    main()
