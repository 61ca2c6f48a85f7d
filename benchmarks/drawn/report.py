"""Sums the rows up, as text and as a chart. A speed is a multiple of the fastest peer's."""

import html
import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.drawn.contest import OURS

_WORST_SHOWN = 5
_WIDTH, _LEFT, _ROW, _OCTAVE = 860, 190, 48, 110
#: The chart's axis goes from 1/8 to 8.
_OCTAVES = 3


class Row(NamedTuple):
    op: str
    shape: str
    #: In microseconds, by name.
    times: dict[str, float]
    #: The time that the chip's bandwidth or its arithmetic allows.
    limit: float
    #: Why each other peer did not run.
    absent: dict[str, str]

    def peer(self) -> str | None:
        return min(self.times.keys() - {OURS}, key=self.times.__getitem__, default=None)

    def speed(self) -> float:
        return self.times[str(self.peer())] / self.times[OURS]

    def __str__(self) -> str:
        times = ", ".join(f"{name} {time:.1f}" for name, time in self.times.items())
        speed = f"{self.speed():5.2f}" if self.peer() else "    -"
        return f"{speed}  {self.shape} ({times}, limit {self.limit:.1f} us)"


def summary(rows: Sequence[Row]) -> Iterator[str]:
    for op, own in _by_op(rows).items():
        ranked = _ranked(own)
        near = sum(row.limit >= 0.9 * row.times[str(row.peer())] for row in ranked)
        mean = f"{geometric_mean(map(Row.speed, ranked)):.3f}" if ranked else "unknown"
        yield (
            f"{op}: geometric mean {mean} over {len(ranked)} of {len(own)} shapes. "
            f"At {near}, the peer is within 10% of the limit."
        )
        yield from (f"  {row}" for row in ranked[:_WORST_SHOWN])
        for peer in dict.fromkeys(name for row in own for name in row.absent):
            reasons = [row.absent[peer] for row in own if peer in row.absent]
            yield f"  {peer} did not run at {len(reasons)} shapes, as with {reasons[0]}"


def chart(rows: Sequence[Row]) -> str:
    """A dot for each shape. Those beyond the axis are drawn at its end."""
    ops = _by_op(rows)
    bottom = 40 + _ROW * len(ops)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH + 20} {bottom + 28}" '
        'font-family="sans-serif" font-size="13" fill="#1f2933">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="16" y="22">Speed at each shape, as a multiple of the fastest peer\'s</text>',
    ]
    for speed in (2.0**power for power in range(-_OCTAVES, _OCTAVES + 1)):
        x, colour = _x(speed), "#1f2933" if speed == 1 else "#d9dee3"
        parts.append(f'<path d="M{x} 36V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{speed:g}</text>')
    for place, (op, own) in enumerate(ops.items()):
        top = 48 + _ROW * place
        parts.append(f'<text x="16" y="{top + 20}">{html.escape(op)}</text>')
        for number, row in enumerate(_ranked(own)):
            colour = "#0b6bcb" if row.speed() >= 1 else "#c2410c"
            parts.append(
                f'<circle cx="{_x(row.speed())}" cy="{top + number * 7 % 32}" r="3" '
                f'fill="{colour}"><title>{html.escape(row.shape)}</title></circle>'
            )
    return "\n".join([*parts, "</svg>", ""])


def _x(speed: float) -> int:
    octaves = max(-_OCTAVES, min(_OCTAVES, math.log2(speed)))
    return round(_LEFT + _OCTAVE * (octaves + _OCTAVES))


def _ranked(rows: Sequence[Row]) -> list[Row]:
    """Those with a peer, from the worst on."""
    return sorted(filter(Row.peer, rows), key=Row.speed)


def _by_op(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {op: [row for row in rows if row.op == op] for op in dict.fromkeys(r.op for r in rows)}
