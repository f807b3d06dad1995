"""Turns the output of `tmux capture-pane -e`, on standard input, into a picture."""

import re
import sys
from html import escape

WIDTH, HEIGHT, MARGIN = 8.4, 18, 12
PLAIN = "#d7dae0"
COLOURS = {1: "#f47067", 2: "#6bc46d", 3: "#e3b341", 5: "#dc8cf0", 6: "#56c5d0"}
BARS = "▁▂▃▄▅▆▇█"


def draw(text: str, x: float, y: float, colour: str, effects: set[int]) -> str:
    """Bars and rules are shapes, so that they do not depend on a font."""
    paint = f'fill="{colour}"' + (' opacity=".55"' if 2 in effects else "")
    if text[0] in BARS:
        height = (BARS.index(text[0]) + 1) * 1.75
        return f'<rect x="{x:.1f}" y="{y + 2 - height}" width="{len(text) * WIDTH:.1f}" height="{height}" {paint}/>'
    if text[0] == "─":
        return f'<rect x="{x:.1f}" y="{y - 5}" width="{len(text) * WIDTH:.1f}" height="1" {paint}/>'
    weight = ' font-weight="bold"' if 1 in effects else ""
    return f'<text x="{x:.1f}" y="{y}" textLength="{len(text) * WIDTH:.1f}" {paint}{weight}>{escape(text)}</text>'


def main() -> None:
    lines, shapes, columns = sys.stdin.read().splitlines(), [], 0
    colour, effects = PLAIN, set[int]()
    for row, line in enumerate(lines):
        column = 0
        for found in re.finditer(rf"\x1b\[([\d;]*)m|([{BARS}─ ])\2*|[^\x1b{BARS}─ ]+", line):
            if found[1] is None:
                if found[0].strip():
                    shapes.append(draw(found[0], MARGIN + column * WIDTH, MARGIN + (row + 1) * HEIGHT - 5, colour, effects))
                column += len(found[0])
                continue
            for code in (int(word or 0) for word in found[1].replace("38;5;", "3").split(";")):
                colour = COLOURS.get(code - 30, PLAIN if code in (0, 39) else colour)
                effects = set() if code in (0, 22) else effects | {code}
        columns = max(columns, column)
    size = f'width="{columns * WIDTH + 2 * MARGIN:.0f}" height="{len(lines) * HEIGHT + 2 * MARGIN}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Menlo, DejaVu Sans Mono, monospace" font-size="14">')
    print('<rect width="100%" height="100%" rx="6" fill="#1c2128"/>', *shapes, "</svg>", sep="\n")


main()
