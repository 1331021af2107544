"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| ([\w.-]+) \| (\w+) \| [\d,]+ \| [\d,]+ \| ([\d.]+) \|", re.MULTILINE)
LEFT, UNIT, PITCH = 190, 150, 22  # pixels: the labels, a ratio of 1, and a row


def main() -> None:
    marks, y, last = [], 24, None
    for shape, workload, ratio in ROW.findall(PAGE.read_text("utf-8")):
        y += PITCH + 10 * (shape != last)
        end = LEFT + round(UNIT * float(ratio))
        if shape != last:
            marks.append(f'<text x="12" y="{y}" font-weight="bold">{shape}</text>')
        marks += [
            f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{workload}</text>',
            f'<rect x="{LEFT}" y="{y - 13}" width="{end - LEFT}" height="16" fill="#3b6fd4"/>',
            f'<text x="{end + 6}" y="{y}">{ratio}x</text>',
        ]
        last = shape
    marks += [
        f'<path d="M{LEFT + UNIT} 34V{y + 10}" stroke="#111" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="26" text-anchor="middle">vLLM on an H100</text>',
    ]
    size = f'width="700" height="{y + 22}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    paper = '<rect width="100%" height="100%" fill="#fff"/>'
    PAGE.with_suffix(".svg").write_text("\n".join([head, paper, *marks, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    main()
