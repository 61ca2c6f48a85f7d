"""Guesses which other values a kernel's constexprs will take, from those that took several."""

import re
from collections.abc import Iterator
from itertools import combinations, product

from sgl_prebuilt.recording.kernels.general import LISTED_OPTIONS, Vary, values_of
from sgl_prebuilt.recording.kernels.section import RecordedFunction
from sgl_prebuilt.recording.kernels.usage import Usage

#: How often a tile is halved and doubled beyond what was recorded, and the largest that results.
_BEYOND, _LARGEST_TILE = 2, 2**15


def sized_constexprs(kernel: RecordedFunction, usage: Usage) -> dict[str, list[int] | None]:
    """For a tile or an option, its likely values in order. None for one to pass at run time."""
    recorded = [launch for launch in kernel.variants.values() if not launch.unsupported]
    tuned = {name for choice in kernel.choices for name in re.findall(r"(\w+)=", choice.config)}
    names = (name for name in usage.arguments if name in usage.constexprs - usage.unused - tuned)
    seen = {name: values for name in names if len(values := values_of(recorded, name)) > 1}
    found = {
        name: _between(values) + _beyond(values, usage) if name in usage.tiles else None
        for name, values in seen.items()
    }
    for option in LISTED_OPTIONS if any(found.values()) else ():
        values = {launch.options[option] for launch in recorded if option in launch.options}
        if option not in tuned and len(values) > 1:
            found[option] = _between(values)
    return found


def guesses(kernel: RecordedFunction, usage: Usage) -> Iterator[Vary]:
    """The likeliest first, which are those that change the fewest tiles of a recorded launch."""
    sized = sized_constexprs(kernel, usage)
    lists = {name: values for name, values in sized.items() if values}
    at_run_time: Vary = dict.fromkeys(name for name in sized if name not in lists)
    if at_run_time:
        yield at_run_time
    for count in range(1, len(lists) + 1):
        # Also without the others, since only the compiler can tell that one must be a constant.
        for others in [at_run_time, {}] if at_run_time else [{}]:
            for names in combinations(lists, count):
                for values in product(*map(lists.__getitem__, names)):
                    yield {**others, **{n: [v] for n, v in zip(names, values, strict=True)}}
    yield from ({name: None} for name in at_run_time)


def _are_powers_of_two(values: set[int]) -> bool:
    return all(value > 0 and value.bit_count() == 1 for value in values)


def _between(values: set[int]) -> list[int]:
    if not _are_powers_of_two(values):
        return sorted(values)
    return [1 << n for n in range(min(values).bit_length() - 1, max(values).bit_length())]


def _beyond(values: set[int], usage: Usage) -> list[int]:
    """A matrix product's tile is not enlarged: it would compile for minutes, and then not fit."""
    found = []
    for step in range(1, _BEYOND + 1) if _are_powers_of_two(values) else ():
        found += [min(values) >> step, 0 if usage.has_product else max(values) << step]
    return [value for value in found if 0 < value <= _LARGEST_TILE]
