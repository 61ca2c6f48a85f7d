"""Compares a call's sizes with those of the recorded traces, and says how they differ."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch._dynamo.source import LocalSource

from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.compilers.inductor.describing import outline
from sgl_prebuilt.compilers.inductor.traces.conditions import Check, Frame, Layout, Sizes
from sgl_prebuilt.compilers.inductor.traces.descriptions import WEAKLY_DYNAMIC

_ROOT = re.compile(r"\b[LG]\['(\w+)'\]")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_RANGE = re.compile(r"(?:(\d+) <= )?N(?: and N)?(?: <= (\d+))?")
#: Inductor guards that sizes fit 32 bits, which no user needs to hear of.
_ANY = 2**31 - 1
#: A larger integer is unlikely to be a size, and may be private.
_LARGEST_SHOWN = 10**6
_MAX_ALTERNATIVES = 6
#: For a view, Dynamo also guards the sizes of its base, though the graph is the same without one.
_BASE = "._base."


class Misfit(NamedTuple):
    subject: str
    #: What it is now, and what the trace needs.
    now: str
    needed: str
    is_a_value: bool = False


def layouts_of(output: Any, checks: Sequence[Check]) -> list[Layout]:
    """`output` is Dynamo's OutputGraph."""
    known = output.input_source_to_sizes_strides
    tensors = (c.source for c in checks if c.kind == "TENSOR_MATCH" and c.source in known)
    return [Layout(s, _static(known[s]["size"]), _static(known[s]["stride"])) for s in tensors]


def integers_of(checks: Sequence[Check], frame: Frame) -> dict[str, int]:
    fixed = (c.source for c in checks if c.kind in ("EQUALS_MATCH", "CONSTANT_MATCH"))
    given = {s.local_name: frame.value(s) for s in fixed if type(s) is LocalSource and s.is_input}
    return {name: v for name, v in given.items() if type(v) is int and abs(v) < _LARGEST_SHOWN}


def inherited(layouts: Sequence[Layout], frame: Frame) -> list[list[int]]:
    """For each, the dimensions that Dynamo will make dynamic because an earlier graph had."""
    tensors = (frame.value(each.source) for each in layouts)
    return [sorted({n for mark in WEAKLY_DYNAMIC for n in getattr(t, mark, ())}) for t in tensors]


def misfits(sizes: Sizes, frame: Frame) -> list[Misfit] | None:
    """None if the trace is of other objects, as of another model with the same `forward`."""
    sizes = without_bases(sizes)
    try:
        return list(_of_shapes(sizes, frame)) or list(_of_the_rest(sizes, frame))
    except Exception:  # the objects are anyone's
        return None


def without_bases(sizes: Sizes) -> Sizes:
    return sizes._replace(
        guards=[guard for guard in sizes.guards if _BASE not in guard],
        symbols={name: symbol for name, symbol in sizes.symbols.items() if _BASE not in name},
    )


def bases_fit(sizes: Sizes, frame: Frame) -> bool:
    """Whether each tensor that was a view is one now, of a base that the trace allows."""
    with suppress(Exception):  # as in `misfits`
        return all(frame.satisfies(guard) for guard in sizes.guards if _BASE in guard)
    return False


def miss_of(each: Sequence[list[Misfit]]) -> Miss:
    """From the misfits of each trace."""
    details, impersonal = [], []
    for subject, now, _, is_a_value in min(each, key=len):
        needed = sorted({m.needed for found in each for m in found if m.subject == subject})
        recorded = f"(recorded: {' or '.join(needed[:_MAX_ALTERNATIVES])})"
        details.append(f"{subject} {now} {recorded}")
        impersonal.append(f"{subject} has another value {recorded}" if is_a_value else details[-1])
    return Miss(Reason.CHANGED, details, "was not recorded at these sizes", impersonal=impersonal)


def _of_shapes(sizes: Sizes, frame: Frame) -> Iterator[Misfit]:
    for source, size, _ in sizes.layouts:
        now, limits = frame.value(source), _limits(source, size, sizes.guards)
        pairs = zip(now.shape, limits, strict=False)
        if now.dim() != len(size) or not all(low <= n <= high for n, (low, high) in pairs):
            needed = f"[{', '.join(_shown_range(*limit) for limit in limits)}]"
            yield Misfit(_plain(source.name), f"is {outline(now)}", needed)
    for name, recorded in sizes.integers.items():
        if (value := frame.scope["L"][name]) != recorded:
            yield Misfit(name, f"is {int(value)}", str(recorded), is_a_value=True)


def _of_the_rest(sizes: Sizes, frame: Frame) -> Iterator[Misfit]:
    for guard in sizes.guards:
        if not frame.satisfies(guard):
            dynamic = (layout for layout in sizes.layouts if None in layout.size)
            if source := next((each.source for each in dynamic if each.source.name in guard), None):
                yield Misfit(
                    _plain(source.name), f"is {outline(frame.value(source))}", _plain(guard)
                )
            else:
                yield Misfit("an argument", "has another value", _plain(guard))
            return  # later guards may count on this one
    for source, _, stride in sizes.layouts:
        if not _fits(now := frame.value(source).stride(), stride):
            yield Misfit(_plain(source.name), f"has the strides {_shown(now)}", _shown(stride))


def _limits(source: Any, size: Sequence[int | None], guards: list[str]) -> list[tuple[int, float]]:
    """The least and the most for each dimension, as far as a guard says so plainly."""
    found: list[tuple[int, float]] = []
    for dimension, fixed in enumerate(size):
        low, high = (0, math.inf) if fixed is None else (fixed, fixed)
        name = f"{source.name}.size()[{dimension}]" if fixed is None else ""
        for guard in (guard.replace(name, "N") for guard in guards if name and name in guard):
            if plain := _RANGE.fullmatch(guard):
                low, high = max(low, int(plain[1] or 0)), min(high, float(plain[2] or "inf"))
        found.append((low, high))
    return found


def _shown_range(low: int, high: float) -> str:
    if high >= _ANY:
        return f"{low} or more" if low else "any"
    return str(low) if low == high else f"{low} to {int(high)}"


def _static(values: Sequence[Any]) -> tuple[int | None, ...]:
    """As Dynamo's guard has them. A symbol may have turned out to be a constant."""
    return tuple(v if type(v) is int or v is None else v.node.maybe_as_int() for v in values)


def _fits(now: Sequence[int], recorded: Sequence[int | None]) -> bool:
    same_rank = len(now) == len(recorded)
    return same_rank and all(old in (None, new) for new, old in zip(now, recorded, strict=True))


def _shown(sizes: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in sizes)}]"


def _plain(text: str) -> str:
    """As the program would write it."""
    return _MEMBER.sub(r".\1", _ROOT.sub(r"\1", text))
