"""Watches Dynamo trace: steers it as the recorded trace went, and records what it has read."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from string import ascii_letters
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import config
from torch.fx.experimental.symbolic_shapes import DimDynamic

from sgl_prebuilt.capture import shortcuts
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import code_digest, opaque
from sgl_prebuilt.compilers.inductor.describing import packages
from sgl_prebuilt.compilers.inductor.state import EVERYTHING, KIND, is_in_use, state
from sgl_prebuilt.compilers.inductor.traces import bytecode, conditions, sizes
from sgl_prebuilt.compilers.inductor.traces.bytecode import Call
from sgl_prebuilt.compilers.inductor.traces.conditions import Check, Frame, Sizes
from sgl_prebuilt.compilers.inductor.traces.texts import Texts
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.artifacts import TRACED_AGAIN
from sgl_prebuilt.pack.tags import running_python

_ORIGIN, FUNCTION = "Dynamo", "the function"
SIZES, CHECKS, CODE = "sizes.pickle", "checks.pickle", "code.pickle"


class _Guarded(NamedTuple):
    """What Dynamo's OutputGraph knew, before it let go of that."""

    sizes: Sizes
    checks: list[Check]
    read: Reads
    outputs: bytecode.Outputs


@dataclass
class Tracing:
    """The trace that this thread is making."""

    frame: Frame
    #: The recorded one that it follows, and the keys of that one's graphs.
    model: Sizes | None
    recorded_graphs: Sequence[str]
    #: The keys of the entries that it has asked Inductor and AOTAutograd for.
    graphs: list[str] = field(default_factory=list)
    entries: dict[str, str | None] = field(default_factory=dict)
    #: Why tracing cannot be skipped next time, if it cannot.
    obstacle: str = ""
    dynamic: dict[str, Any] = field(default_factory=dict)
    symbols: dict[str, str] = field(default_factory=dict)
    #: Its symbols, by their environment, their recorded name and their value. Dynamo makes a new
    #: environment each time that it starts again.
    as_recorded: dict[tuple[Any, str, Any], Any] = field(default_factory=dict)
    #: All that it has run. Dynamo's own list lacks the functions that have raised.
    codes: list[CodeType] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)
    #: The attributes that it has asked for, in a way that lets them be absent.
    lookups: set[tuple[Any, str]] = field(default_factory=set)
    guarded: _Guarded | None = None


def keep(
    call: Call, tracing: Tracing, guarded: _Guarded, code: CodeType, facts: dict[str, str]
) -> None:
    with suppress(Exception):  # a program is not to fail for being watched
        files = {
            SIZES: conditions.pickled(guarded.sizes),
            CHECKS: conditions.pickled(guarded.checks),
        }
        inputs = {FUNCTION: code_digest(call.code), "the sizes": opaque(_outline(guarded.sizes))}
        inputs["the graphs"] = opaque(repr(graphs := sorted(set(tracing.graphs))))
        named = KIND, f"{EVERYTHING}({call.code.co_name})", _ORIGIN, inputs, packages()
        request, shown = Request(*named, python=running_python()), dict(inputs)
        try:
            files[CODE] = bytecode.saved(code, tracing, guarded.outputs, guarded.checks, facts)
        except UnsupportedError as error:
            shown[TRACED_AGAIN] = str(error)
        texts = Texts(tracing.codes, guarded.checks)
        if private := [name for name in (SIZES, CHECKS) if texts.is_private(files[name])]:
            shown[TRACED_AGAIN] = "it has read a dict by a key that may be private"
            only_sizes = {SIZES: files[SIZES], CHECKS: conditions.pickled([])}
            files = {} if SIZES in private else only_sizes
        shortcuts.keep(request, files, guarded.read, shown, graphs)


def _outline(found: Sizes) -> str:
    layouts = [(source.name, *rest) for source, *rest in found.layouts]
    return repr([layouts, found.guards, found.integers, found.assumes_static])


def _build_guards(
    original: Callable[..., None], manager: Any, code: Any, output: Any, *args: Any, **kw: Any
) -> None:
    original(manager, code, output, *args, **kw)
    if not (broker.recording and (tracing := state.tracing) and tracing.graphs):
        return
    with suppress(Exception):  # as in `_keep`
        imports = conditions.imports_of(output)
        checks = conditions.checks_of(output, tracing.frame, tracing.codes, tracing.lookups)
        of_shapes = (guard for guard in output.guards if guard.create_fn_name() == "SHAPE_ENV")
        found = Sizes(
            layouts := sizes.layouts_of(output, checks),
            list(
                dict.fromkeys(
                    conditions.renamed(text) for g in of_shapes for text in g.code_list or ()
                )
            ),
            sizes.integers_of(checks, tracing.frame),
            tracing.dynamic,
            dict(tracing.symbols),
            imports,
            sizes.inherited(layouts, tracing.frame),
            config.assume_static_by_default,
        )
        (read := Reads()).add_traced(tracing.codes)
        for name in tracing.variables:
            read.add_variable(name)
        tracing.guarded = _Guarded(
            found, checks, read, bytecode.Outputs.of(output, tracing.frame.values())
        )


def _what_is_dynamic(
    original: Callable[..., Any], tx: Any, name: str, entry: Any, **kw: Any
) -> Any:
    alone = copy.copy(entry)
    result = original(tx, name, entry, **kw)
    if not (tracing := state.tracing):
        return result
    if tracing.model:
        result = copy.copy(tracing.model.dynamic.get(name, alone))
    if result != alone:
        tracing.dynamic[name] = copy.copy(result)
    return result


def _create_symbol(
    original: Callable[..., Any], env: Any, val: Any, source: Any, *args: Any, **kw: Any
) -> Any:
    """Sizes that happen to be equal get one symbol. Here those do that had one when recorded."""
    if not (tracing := state.tracing):
        return original(env, val, source, *args, **kw)
    wanted = tracing.model and tracing.model.symbols.get(source.name)
    is_duck = (args[0] if args else kw.get("dynamic_dim", DimDynamic.DUCK)) is DimDynamic.DUCK
    if wanted and is_duck:
        env.val_to_var.pop(val, None)
        if (env, wanted, val) in tracing.as_recorded:
            env.val_to_var[val] = tracing.as_recorded[env, wanted, val]
    symbol = original(env, val, source, *args, **kw)
    if symbol.is_Symbol:
        tracing.symbols[source.name] = str(symbol)
        if wanted:
            tracing.as_recorded[env, wanted, val] = symbol
    return symbol


def _number_symbol(original: Callable[..., int], env: Any, source_name: str) -> int:
    """As it was recorded, since a graph's key has the names of its symbols.

    Dynamo names one after the first size with its value, which for a view is a size of the base.
    """
    if not ((tracing := state.tracing) and tracing.model):
        return original(env, source_name)
    recorded = tracing.model.symbols
    env.unique_ids.update(map(_number_of, set(recorded.values())))  # for no other size to take
    wanted = recorded.get(source_name)
    if wanted and not any(key[:2] == (env, wanted) for key in tracing.as_recorded):
        return _number_of(wanted)
    return original(env, source_name)


def _number_of(symbol: str) -> int:
    return int(symbol.lstrip(ascii_letters))


_SHAPES = "torch.fx.experimental.symbolic_shapes"
PATCHES = [
    Patch(module, name, around(wrapper), parameters, when=is_in_use)
    for module, name, wrapper, parameters in (
        ("torch._dynamo.guards", "CheckFunctionManager.__init__", _build_guards, ["output_graph"]),
        ("torch._dynamo.pgo", "update_automatic_dynamic", _what_is_dynamic, ["entry"]),
        (_SHAPES, "ShapeEnv.create_symbol", _create_symbol, ()),
        (_SHAPES, "ShapeEnv._generate_unique_id", _number_symbol, ["source_name"]),
    )
]
