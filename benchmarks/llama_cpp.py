"""llama.cpp on the same bf16 SmolLM2-1.7B: cold decoding and prefill. Needs `llama-server`."""

import ctypes
import json
import os
import shutil
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, empty_page_cache, report, run_apart, seconds_per_token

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
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, and not halves.
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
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


def theirs(path: Path) -> dict[str, Any]:
    from tests.support.s3_server import free_port

    port = free_port()
    command = ["llama-server", "-m", path, "-c", "512", "-t", str(os.cpu_count())]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def next_token(ids: list[int], *, cold: bool, reuse: bool = True) -> tuple[int, float]:
        if cold:
            make_cold(server.pid, path)
        body = {"prompt": ids, "n_predict": 1, "temperature": 0, "return_tokens": True}
        body |= {"cache_prompt": reuse, "ignore_eos": True}
        data, began = json.dumps(body).encode(), time.perf_counter()
        with opener.open(f"http://127.0.0.1:{port}/completion", data) as reply:
            return json.load(reply)["tokens"][0], time.perf_counter() - began

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            ids, results = list(harness.PROMPT_IDS), {}
            while len(ids) == len(harness.PROMPT_IDS):
                try:
                    ids.append(next_token(ids, cold=False)[0])
                except OSError:
                    if server.poll() is not None:
                        raise
                    time.sleep(0.5)
            for name, cold in (("in RAM", False), ("cold", True)):
                times = []
                for _ in range(5):
                    token, seconds = next_token(ids, cold=cold)
                    ids, times = [*ids, token], [*times, seconds]
                results[name] = (
                    statistics.median(times),
                    next_token(PREFILL, cold=cold, reuse=False)[1],
                )
        finally:
            server.kill()
    return {"results": results, "tokens": ids}


def ours(folder: str, budget: str) -> dict[str, Any]:
    import torch

    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(folder, device="cpu", host_memory=budget)
    run = decode(model, 11, lambda: empty_page_cache(folder))
    began = time.perf_counter()
    model(torch.tensor([PREFILL]), logits_to_keep=1)
    return {"times": (seconds_per_token(run), time.perf_counter() - began), "tokens": run["tokens"]}


def main() -> None:
    if not shutil.which("llama-server"):
        raise SystemExit("This benchmark needs `llama-server` on PATH (conda-forge: llama.cpp).")
    harness.describe_machine()
    folder, path = harness.smollm("1.7B"), harness.WORK / "gguf" / "SmolLM2-1.7B-bf16.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        run_apart(convert, folder, path, peer=True)
        os.sync()
    peer = theirs(path)
    rows = {f"llama.cpp, {name}": times for name, times in peer["results"].items()}
    for name, budget in (("in RAM", "5GB"), ("cold, in 700 MB", "700MB")):
        run = run_apart(ours, folder, budget)
        rows[f"layerfeed, {name}"] = run["times"]
    for name, (token, prefill) in rows.items():
        report(name, f"{token:.2f} s/token, {prefill:.1f} s for 256 tokens")
    report("  the same greedy tokens", str(run["tokens"] == peer["tokens"]))


if __name__ == "__main__":
    main()
