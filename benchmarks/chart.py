"""Draws docs/figures.svg from the figures in the README's table, so that the two agree."""

from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.harness import ROOT

TIMES = "\N{MULTIPLICATION SIGN}"
WIDTH, ROW_HEIGHT, LABEL_WIDTH, RIGHT_MARGIN = 820, 36, 360, 60
INK, FAINT_INK, BAR = "#24292f", "#57606a", "#2f81f7"


class Figure(NamedTuple):
    """One row of the README's table, with each cell as it is written there."""

    model: str
    case: str
    seconds: str
    baseline: str
    baseline_seconds: str
    speed: str

    @property
    def ratio(self) -> float:
        return float(self.speed.removesuffix(TIMES))


def read_figures() -> list[Figure]:
    lines = (ROOT / "README.md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.endswith(f"{TIMES} |")]
    return [Figure(*cells) for cells in rows]


def draw(figures: list[Figure]) -> str:
    """Return the SVG of a bar chart of the speed ratios."""
    scale = (WIDTH - LABEL_WIDTH - RIGHT_MARGIN) / max(figure.ratio for figure in figures)
    height = ROW_HEIGHT * (len(figures) + 1) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LABEL_WIDTH}" y="22" font-weight="bold">Times as fast (the line is 1)</text>',
    ]
    for number, figure in enumerate(figures, 1):
        parts += _draw_row(figure, ROW_HEIGHT * number, scale)
    line = f"M{LABEL_WIDTH + scale:.0f} {ROW_HEIGHT}V{height - 8}"
    parts += [f'<path d="{line}" stroke="{INK}" stroke-dasharray="2"/>', "</svg>"]
    return "\n".join(parts) + "\n"


def _draw_row(figure: Figure, top: int, scale: float) -> list[str]:
    title = escape(f"{figure.model}: {figure.case}")
    times = escape(f"{figure.seconds} s, against {figure.baseline_seconds} s for {figure.baseline}")
    label = f'x="{LABEL_WIDTH - 8}" text-anchor="end"'
    length = figure.ratio * scale
    after_bar = LABEL_WIDTH + max(length, scale) + 6
    return [
        f'<text {label} y="{top + 14}">{title}</text>',
        f'<text {label} y="{top + 28}" fill="{FAINT_INK}">{times}</text>',
        f'<rect x="{LABEL_WIDTH}" y="{top + 7}" width="{length:.0f}" height="20" fill="{BAR}"/>',
        f'<text x="{after_bar:.0f}" y="{top + 21}">{figure.speed}</text>',
    ]


def main() -> None:
    (ROOT / "docs" / "figures.svg").write_text(draw(read_figures()), "utf-8")


if __name__ == "__main__":
    main()
