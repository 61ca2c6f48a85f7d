"""Draws the README's chart: python -m benchmarks.chart docs/comparison.json > docs/speed.svg"""

import html
import json
import sys
from pathlib import Path
from typing import Any

WIDTH, LEFT, PEER_BAR, TOP, ROW = 860, 250, 110, 62, 42
DECODE, FIRST_TOKEN = "#0b6bcb", "#a3adb8"


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>'


def chart(report: dict[str, Any]) -> str:
    results = [result for result in report["results"] if "peer" in result["tokens_per_s"]]
    bottom = TOP + ROW * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 8}" '
        'font-family="sans-serif" font-size="13" fill="#1f2933">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 22, f"Speed as a multiple of the faster peer's ({report['device']})"),
        bar(LEFT + 240, 34, 15, DECODE) + text(LEFT + 261, 46, "decoding"),
        bar(LEFT + 340, 34, 15, FIRST_TOKEN) + text(LEFT + 361, 46, "first token"),
    ]
    for row, result in enumerate(results):
        y = TOP + ROW * row
        parts.append(text(LEFT - 10, y + 21, "{model}, {batch} / {prompt}".format(**result), "end"))
        rate, wait = result["tokens_per_s"], result["first_token_ms"]
        ratios = {DECODE: rate["ours"] / rate["peer"], FIRST_TOKEN: wait["peer"] / wait["ours"]}
        for place, (colour, ratio) in enumerate(ratios.items()):
            length = ratio * PEER_BAR
            parts.append(bar(LEFT, y + 17 * place, length, colour))
            parts.append(
                text(LEFT + max(length, PEER_BAR) + 6, y + 17 * place + 12, f"{ratio:.2f}")
            )
    parts += [
        f'<path d="M{LEFT + PEER_BAR} {TOP - 8}V{bottom - 6}" stroke="#1f2933" '
        'stroke-dasharray="4"/>',
        text(LEFT + PEER_BAR, 46, report["peer"], "middle"),
    ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
