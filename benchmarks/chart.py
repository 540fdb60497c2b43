"""Draws docs/figures.svg from the figures in the README's table, so that the two agree."""

import re
from xml.sax.saxutils import escape

from benchmarks.harness import ROOT

TIMES = "\N{MULTIPLICATION SIGN}"
WIDTH, ROW, LABELS = 820, 26, 430
INK, BAR = "#24292f", "#2f81f7"


def main() -> None:
    table = re.findall(
        r"^\| (.+?) \| (.+?) \| ([\d.]+)\N{MULTIPLICATION SIGN} \|$",
        (ROOT / "README.md").read_text("utf-8"),
        re.M,
    )
    scale, height = (
        (WIDTH - LABELS - 60) / max(float(row[2]) for row in table),
        ROW * (len(table) + 2),
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LABELS}" y="18" font-weight="bold">Times as fast (the line is 1)</text>',
    ]
    for number, (work, against, gain) in enumerate(table, 1):
        y, length = ROW * number + 6, float(gain) * scale
        label = escape(f"{work}, against {against}")
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="18" fill="{BAR}"/>',
            f'<text x="{LABELS + max(length, scale) + 6:.0f}" y="{y + 13}">{gain}{TIMES}</text>',
        ]
    line = f"M{LABELS + scale:.0f} {ROW}V{height - ROW / 2:.0f}"
    parts += [f'<path d="{line}" stroke="{INK}" stroke-dasharray="2"/>', "</svg>"]
    (ROOT / "docs" / "figures.svg").write_text("\n".join(parts) + "\n", "utf-8")


if __name__ == "__main__":
    main()
