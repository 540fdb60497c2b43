"""Packing SmolLM2-360M: size and decoding speed beside zstd and ZipNN, and where it pays."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, report, run_apart, seconds_per_token

BLOCK = 1 << 20


def weights_of(path: str) -> memoryview:
    data = Path(path).read_bytes()
    return memoryview(data)[8 + int.from_bytes(data[:8], "little") :]


def speed(size: int, work: Callable[[], object]) -> float:
    """GB for each second of one core, the best of three."""
    times = []
    for _ in range(3):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return size / min(times) / 1e9


def layerfeed(path: str) -> tuple[float, float]:
    from layerfeed.storage.packed.frames import FRAME_BYTES, Decoder, encode

    raw = weights_of(path)
    starts = range(0, len(raw), FRAME_BYTES)
    frames = [encode(raw[at : at + FRAME_BYTES], 2) for at in starts]
    decoder, out = Decoder(), memoryview(bytearray(len(raw)))

    def decode_all() -> None:
        for at, (frame, stored) in zip(starts, frames, strict=True):
            decoder.decode(frame, memoryview(stored), out[at : at + frame.raw_size])

    rate = speed(len(raw), decode_all)
    assert out.obj == bytes(raw)
    return sum(frame.stored_size for frame, _ in frames) / len(raw), rate


def zstd(path: str) -> tuple[float, float]:
    import zstandard

    raw, decoder = weights_of(path), zstandard.ZstdDecompressor()
    frames = [zstandard.compress(raw[at : at + BLOCK], 3) for at in range(0, len(raw), BLOCK)]
    out = bytearray(BLOCK)
    rate = speed(len(raw), lambda: [decoder.stream_reader(f).readinto(out) for f in frames])
    return sum(map(len, frames)) / len(raw), rate


def zipnn(path: str) -> tuple[float, float]:
    from zipnn import ZipNN

    raw, codec = weights_of(path), ZipNN(bytearray_dtype="bfloat16", threads=1)
    frames = [
        codec.compress(bytes(raw[at : at + 8 * BLOCK])) for at in range(0, len(raw), 8 * BLOCK)
    ]
    rate = speed(len(raw), lambda: [len(codec.decompress(frame)) for frame in frames])
    return sum(map(len, frames)) / len(raw), rate


def decoding(source: str, tokens: int) -> dict[str, Any]:
    import torch

    from layerfeed import AutoModel

    model = AutoModel.from_pretrained(source, device="cpu", host_memory="300MB", exact=True)
    logits = model(torch.tensor([harness.PROMPT_IDS])).logits
    digest = hashlib.sha256(logits.view(torch.uint8).numpy().tobytes()).hexdigest()
    return decode(model, tokens) | {"logits": digest}


def compare(name: str, plain: object, packed: object, tokens: int, target: float = 0) -> float:
    runs = [run_apart(decoding, source, tokens) for source in (plain, packed)]
    if runs[0]["logits"] != runs[1]["logits"]:
        raise SystemExit("The packed model gives other logits.")
    times = [seconds_per_token(run) for run in runs]
    gain = times[0] / times[1]
    figure = f"{times[0]:.2f}, {times[1]:.2f} s/token: {gain:.2f}x"
    report(f"plain, packed: {name}", figure, f"{target}x", gain >= target if target else None)
    return times[1]


def main() -> None:
    from layerfeed import pack

    harness.describe_machine()
    plain = harness.smollm("360M")
    size = (weights := plain / "model.safetensors").stat().st_size
    for codec in (layerfeed, zstd, zipnn):
        share, rate = run_apart(codec, weights, peer=codec is zipnn)
        met = share <= 0.68 and rate >= 1.5 if codec is layerfeed else None
        report(codec.__name__, f"{share:.1%}, {rate:.2f} GB/s a core", "68% and 1.5 GB/s", met)

    with tempfile.TemporaryDirectory(dir=harness.WORK) as packed, harness.minio() as server:
        began = time.perf_counter()
        pack(plain, packed)
        rate = size / (time.perf_counter() - began) / 1e6
        share = sum(path.stat().st_size for path in Path(packed).glob("*.lfz")) / size
        report("layerfeed pack, disk to disk", f"{share:.1%}, {rate:.0f} MB/s")
        urls = server.upload(plain), server.upload(packed)
        for rate, tokens, target in ((100e6, 6, 1.35), (400e6, 10, 0), (800e6, 14, 0)):
            with harness.shaped(server, rate, 100e6):
                compare(f"{rate / 1e6:.0f} MB/s link", *urls, tokens, target)
        os.environ["AWS_ENDPOINT_URL"] = server.url
        compare("unshaped loopback", *urls, 14)
        fastest = compare("local disk", plain, packed, 14)
    from layerfeed import AutoModel

    with AutoModel.from_pretrained(
        plain, device="cpu", host_memory="300MB", exact=True
    ).feed as feed:
        rate = feed.stats().streamed_bytes / fastest
    report("a link this fast feeds plain as fast as packed", f"{rate / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
