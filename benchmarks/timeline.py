"""Draws docs/timeline.svg from the trace of a real run: packed, from MinIO, partly cached."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import decode, run_apart

COLOURS = {"read": "#2b6cb0", "cache": "#2c7a7b", "decode": "#805ad5", "wait": "#a0aec0"}
COLOURS |= {"compute": "#dd6b20", "pass": "#4a5568"}
LEFT, WIDTH = 70, 820


def traced(url: str, work: str) -> None:
    from layerfeed import AutoModel

    options = {"host_memory": "200MB", "disk_cache": "150MB", "cache_dir": work}
    model = AutoModel.from_pretrained(url, device="cpu", **options)
    decode(model, 6)
    model.feed.save_trace(f"{work}/trace.json")


def draw(events: list[dict[str, Any]]) -> str:
    first, last = (next(e for e in events if e["name"] == f"pass {n}") for n in (4, 5))
    start, end = first["ts"], last["ts"] + last["dur"]
    shown = [e for e in events if e["ph"] == "X" and e["ts"] < end and e["ts"] + e["dur"] > start]

    def x(time: float) -> float:
        return LEFT + WIDTH * (min(max(time, start), end) - start) / (end - start)

    shapes, top = [], 8
    for stage, colour in COLOURS.items():
        spans = [event for event in shown if event["cat"] == stage]
        lanes = sorted({span["tid"] for span in spans})
        height = max(5, 16 // max(1, len(lanes)))
        shapes.append(f'<text x="6" y="{top + 12}">{stage}</text>')
        for span in spans:
            left, y = x(span["ts"]), top + lanes.index(span["tid"]) * height
            width = max(0.4, x(span["ts"] + span["dur"]) - left - 0.6)
            box = f'x="{left:.1f}" y="{y}" width="{width:.1f}" height="{height - 1}"'
            shapes.append(f'<rect {box} fill="{colour}"/>')
        top += max(16, height * len(lanes)) + 8
    for time in range(0, int(end - start) - 50_000, 250_000):
        shapes.append(f'<text x="{x(start + time):.0f}" y="{top + 10}">{time / 1e6:g} s</text>')
    size = f'width="{LEFT + WIDTH + 10}" height="{top + 20}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    from layerfeed import pack

    with (
        harness.minio() as server,
        harness.shaped(server, 400e6),
        tempfile.TemporaryDirectory(dir=harness.WORK) as work,
    ):
        pack(harness.smollm("360M"), f"{work}/packed")
        url = server.upload(f"{work}/packed")
        run_apart(traced, url, work)
        events = json.loads(Path(work, "trace.json").read_text())["traceEvents"]
    (harness.ROOT / "docs" / "timeline.svg").write_text(draw(events))


if __name__ == "__main__":
    main()
