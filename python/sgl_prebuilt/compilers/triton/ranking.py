"""Decides between an autotuner's configs where its own timings say too little.

At a small size, most configs take as long as a launch does, and noise picks the winner. That one
may be much slower with another grid, or as a variant that assumes less.
"""

import math
from collections.abc import Callable, Sequence

from sgl_prebuilt.pack.manifest import TunedChoice

#: Triton's default. Fewer warps run short of registers, and more of them idle.
_USUAL_WARPS = 4
#: Of 255. With more, a general variant or a longer loop is likely to spill some.
_SAFE_REGISTERS = 224


def handicapped(milliseconds: float, warps: int, registers: int) -> float:
    """So that a tie goes to a config with registers to spare, and the usual number of warps."""
    risk = (registers > _SAFE_REGISTERS) + abs(math.log2(warps / _USUAL_WARPS)) / 3
    return milliseconds + _noise(milliseconds) * risk


def safest_first(
    choices: Sequence[TunedChoice], distance: Callable[[TunedChoice], float]
) -> list[TunedChoice]:
    """By how much their configs lost at all the sizes that were timed, above all at near ones."""
    timed = [(dict(c.timings), 1 / (1 + distance(c)) ** 2) for c in choices if c.timings]
    losses = {
        config: sum(weight * _loss(config, timings) for timings, weight in timed)
        for config in {choice.config for choice in choices}
    }
    return sorted(choices, key=lambda choice: losses[choice.config])


def _loss(config: str, timings: dict[str, float]) -> float:
    if config not in timings:  # it was pruned there, or could not run
        return 1
    enough = (best := min(timings.values())) + _noise(best)
    return math.log(timings[config] / enough) if timings[config] > enough > 0 else 0


def _noise(milliseconds: float) -> float:
    return min(0.001, milliseconds / 5)
