"""Draws the two charts of docs/performance.md from its tables."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
RATIO_ROW = re.compile(r"^\| ([\w. -]+) \| (\w+) \| [\d,]+ \| [\d,]+ \| \**([\d.]+)\** \| \d+% \|", re.MULTILINE)
LATENCY_ROW = re.compile(
    r"^\| (\d+) a second \| (paged|vLLM) \| [\d.]+ \| ([\d.]+) \| [\d.]+ \| ([\d.]+) \|", re.MULTILINE
)
COLOURS = {"paged": "#3b6fd4", "vLLM": "#b3541e"}
LEFT, UNIT, PITCH = 310, 130, 22  # pixels: the labels, a ratio of 1, and a row
PANEL, TOP, BOTTOM = 350, 44, 220  # pixels: a latency panel's width, and the ends of its upright axis


def draw_ratios(page: str) -> None:
    marks, y, last = [], 24, None
    for shape, workload, ratio in RATIO_ROW.findall(page):
        y += PITCH + 10 * (shape != last)
        end = LEFT + round(UNIT * float(ratio))
        if shape != last:
            marks.append(f'<text x="12" y="{y}" font-weight="bold">{shape}</text>')
        marks += [
            f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{workload}</text>',
            f'<rect x="{LEFT}" y="{y - 13}" width="{end - LEFT}" height="16" fill="{COLOURS["paged"]}"/>',
            f'<text x="{end + 6}" y="{y}">{ratio}x</text>',
        ]
        last = shape
    marks += [
        f'<path d="M{LEFT + UNIT} 34V{y + 10}" stroke="#111" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="26" text-anchor="middle">vLLM on the same H100</text>',
    ]
    save("performance.svg", marks, height=y + 22)


def draw_latency(page: str) -> None:
    rows = LATENCY_ROW.findall(page.replace("**", "").replace(",", ""))
    first_tokens = {(server, int(rate)): float(first) for rate, server, first, _ in rows}
    gaps = {(server, int(rate)): float(gap) for rate, server, _, gap in rows}
    marks = panel("p99 to the first token, ms", first_tokens, 50) + panel("p99 gap, ms", gaps, 50 + PANEL)
    save("latency.svg", marks, height=BOTTOM + 50)


def panel(title: str, points: dict[tuple[str, int], float], left: int) -> list[str]:
    """`points` are by server and rate."""
    rates, most, width = sorted({rate for _, rate in points}), max(points.values()), PANEL - 100
    xs = {rate: left + round(width * rate / rates[-1]) for rate in rates}
    marks = [
        f'<text x="{left}" y="24" font-weight="bold">{title}</text>',
        f'<path d="M{left} {TOP}V{BOTTOM}h{width}" stroke="#111" fill="none"/>',
        f'<text x="{left - 6}" y="{TOP + 5}" text-anchor="end">{most:.0f}</text>',
        f'<text x="{left - 6}" y="{BOTTOM + 5}" text-anchor="end">0</text>',
        f'<text x="{left + width // 2}" y="{BOTTOM + 38}" text-anchor="middle">requests a second</text>',
        *(f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{rate}</text>' for rate, x in xs.items()),
    ]
    for place, (server, colour) in enumerate(COLOURS.items()):
        ys = [BOTTOM - round((BOTTOM - TOP) * points[server, rate] / most) for rate in rates]
        line = " ".join(f"{x},{y}" for x, y in zip(xs.values(), ys, strict=True))
        marks += [
            f'<polyline points="{line}" stroke="{colour}" stroke-width="2" fill="none"/>',
            f'<text x="{left + 12}" y="{TOP + 10 + 18 * place}" fill="{colour}">{server}</text>',
        ]
    return marks


def save(name: str, marks: list[str], height: int) -> None:
    size = f'width="720" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    paper = '<rect width="100%" height="100%" fill="#fff"/>'
    PAGE.with_name(name).write_text("\n".join([head, paper, *marks, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    draw_ratios(PAGE.read_text("utf-8"))
    draw_latency(PAGE.read_text("utf-8"))
