"""General variants, which serve a recorded kernel at sizes that were not recorded.

Triton specialises on whether each integer is 1, a multiple of 16, or neither. A general variant
gives that up for some integers. There are several, from the least given up to the most, and a
launch takes the most specialised one that is valid for it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sgl_prebuilt.recording.kernels.section import (
    ALIGNED,
    RecordedFunction,
    Specialisation,
)
from sgl_prebuilt.recording.kernels.usage import Usage

#: The options that a program may choose along with a tile, and so may need a list of values too.
LISTED_OPTIONS = ("num_warps", "num_stages")
_FEW = 6
_INTEGER = re.compile(r"[iu](32|64)\b")

#: For each constexpr or option, its values. None for a constexpr to be passed at run time.
Vary = Mapping[str, Sequence[int] | None]


class General(NamedTuple):
    launch: Specialisation
    #: The constexprs that it takes at run time.
    varied: list[str]
    #: It is for values of constexprs that nobody has recorded or asked for.
    is_guess: bool = False


def general_variants(
    kernel: RecordedFunction, usage: Usage, vary: Vary, is_guess: bool = False
) -> Iterator[General]:
    """May repeat itself, and the recorded variants. Those with `gpus` are the ones asked for."""
    recorded = [launch for launch in kernel.variants.values() if not launch.unsupported]
    asked = {name for name, values in vary.items() if values is None}
    lists = {name: values for name, values in vary.items() if values is not None}
    changed, resized = _evidence(recorded, usage)
    may_align = {
        name for launch in recorded for name, kind in launch.params.items() if ALIGNED in kind
    } | {name for name in asked if all(v % 16 == 0 for v in values_of(recorded, name))}

    for launch in recorded:
        integers = {name for name in _relaxable(launch, usage) if not _is_pointer(launch, name)}
        strides = {name for name in integers if _root(name) in usage.strides - usage.unused}
        constexprs = {
            name
            for name, value in launch.constants.items()
            if type(value) is int and name in usage.constexprs & (asked | usage.unused)
        } - lists.keys()
        unused = {name for name in integers | constexprs if _root(name) in usage.unused}
        sizes = (changed & _relaxable(launch, usage)) | (resized & integers - strides) | constexprs
        steps = [(sizes | unused, kept) for kept in _kept(sorted(sizes & may_align - unused))]
        # For what the recording did not show: any size, and then strides that depend on one.
        wider = sizes | (integers - strides)
        unit = {name for name in strides if name in launch.constants}
        moving = strides & resized if changed or resized else strides - unit
        steps += [(wider, set()), (wider | moving, set())]
        if is_guess:  # there are many, so each gets only the most aligned step and the widest
            steps = [steps[-3], steps[-1]]
        for values in itertools.product(*lists.values()):
            listed = _with_values(launch, dict(zip(lists, values, strict=True)))
            for index, (relaxed, aligned) in enumerate(steps):
                general = _relax(listed, usage, relaxed, aligned)
                required = index == 0 and constexprs & asked and listed == launch and not is_guess
                gpus = launch.gpus if required else ()
                yield General(replace(general, gpus=gpus), sorted(constexprs), is_guess)


def values_of(recorded: list[Specialisation], name: str) -> set[int]:
    return {v for launch in recorded if type(v := launch.constants.get(name)) is int}


def _root(name: str) -> str:
    return name.partition(".")[0]


def _is_pointer(launch: Specialisation, name: str) -> bool:
    return launch.params.get(name, "").startswith("*")


def _relaxable(launch: Specialisation, usage: Usage) -> set[str]:
    """The run-time integers and pointers, with those that the JIT made constants for being 1."""
    ones = (name for name, value in launch.constants.items() if type(value) is int and value == 1)
    return {
        *(name for name in ones if _root(name) not in usage.constexprs),
        *(name for name, kind in launch.params.items() if kind[0] == "*" or _INTEGER.match(kind)),
    }


def _evidence(recorded: list[Specialisation], usage: Usage) -> tuple[set[str], set[str]]:
    """The arguments that Triton specialised in several ways, and those that had several values."""
    ways: dict[str, set[object]] = defaultdict(set)
    values: dict[str, set[object]] = defaultdict(set)
    for launch in recorded:
        for name in _relaxable(launch, usage):
            ways[name].add(ALIGNED in launch.params[name] if name in launch.params else None)
            values[name].update(launch.samples.get(name, ()))
    changed, resized = (
        {n for n, seen in table.items() if len(seen) > 1} for table in (ways, values)
    )
    return changed, resized


def _kept(names: list[str]) -> list[set[str]]:
    """Which sizes stay aligned: none of them, all but one if there are few, and all."""
    all_but_one = [set(names) - {name} for name in names] if len(names) <= _FEW else []
    return [set(), *all_but_one, set(names)]


def _with_values(launch: Specialisation, values: dict[str, int]) -> Specialisation:
    constants, options = (
        table | {name: value for name, value in values.items() if type(table.get(name)) is int}
        for table in (launch.constants, launch.options)
    )
    return replace(launch, constants=constants, options=options)


def _relax(
    launch: Specialisation, usage: Usage, names: Collection[str], aligned: Collection[str]
) -> Specialisation:
    params = dict(launch.params)
    for name in names:
        kind = params.get(name, "i32").removesuffix(ALIGNED)
        params[name] = kind + ALIGNED if name in aligned else kind

    def position(name: str) -> list[int]:
        return [usage.arguments.index(_root(name)), *map(int, name.split(".")[1:])]

    signature = ", ".join(f"{name}: {params[name]}" for name in sorted(params, key=position))
    constants = {name: value for name, value in launch.constants.items() if name not in names}
    return Specialisation(signature, constants, launch.options)
