"""Draws the README's chart: python -m benchmarks.chart docs/bench.json > docs/decode.svg

The input is the output of `sgl-prebuilt bench --json`.
"""

import html
import json
import sys
from pathlib import Path
from typing import Any

#: SGLang 0.5.17's tokens a second on an H100, by (model, batch, prompt); see docs/performance.md.
SGLANG = {
    ("llama-3.2-1b", 1, 128): 580,
    ("llama-3.1-8b", 1, 128): 158,
    ("qwen3-0.6b", 1, 128): 581,
    ("llama-3.2-1b", 32, 128): 15_530,
    ("llama-3.2-1b", 32, 2048): 13_090,
    ("llama-3.1-8b", 32, 2048): 3300,
}
WIDTH, LEFT, FULL_BAR, TOP, ROW = 800, 210, 540, 62, 48
OURS, THEIRS = "#0b6bcb", "#a3adb8"


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    box = f'<rect x="{x}" y="{y}" width="{length:.0f}" height="17" fill="{colour}"/>'
    return box + text(x + length + 6, y + 13, label)


def chart(report: dict[str, Any]) -> str:
    results = {(r["model"], r.get("batch"), r.get("prompt")): r for r in report["results"]}
    cases = [case for case in SGLANG if case in results]
    bottom = TOP + ROW * len(cases)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 8}" '
        'font-family="sans-serif" font-size="13" fill="#1f2933">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            16, 22, f"Decode tokens a second, as a share of the memory limit ({report['device']})"
        ),
        bar(LEFT, 32, 17, OURS, "sgl-prebuilt") + bar(LEFT + 120, 32, 17, THEIRS, "SGLang 0.5.17"),
        f'<path d="M{LEFT + FULL_BAR} {TOP - 8}V{bottom - 6}" stroke="#1f2933" '
        'stroke-dasharray="4"/>',
        text(LEFT + FULL_BAR, 45, "memory limit", "middle"),
    ]
    for row, case in enumerate(cases):
        result, y = results[case], TOP + ROW * row
        scale = FULL_BAR * result["share_of_floor"] / result["tokens_per_s"]
        parts.append(text(LEFT - 10, y + 23, "{}, {} / {}".format(*case), "end"))
        for offset, colour, rate in ((0, OURS, result["tokens_per_s"]), (19, THEIRS, SGLANG[case])):
            parts.append(bar(LEFT, y + offset, rate * scale, colour, f"{rate:,.0f}"))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
