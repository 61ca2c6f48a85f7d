"""Records each of Dynamo's traces, and finds the one that is valid for a call.

What Dynamo makes dynamic depends on the sizes that it has met so far. A served call is traced as
the recorded one with its sizes was, so the order of the calls does not decide which graph it needs.
"""

import copy
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from types import CodeType
from typing import Any, NamedTuple

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import dynamo_tls
from torch._dynamo.types import ConvertFrameReturn
from torch.fx.experimental.symbolic_shapes import DimDynamic

from sgl_prebuilt.capture import shortcuts
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import code_digest, opaque
from sgl_prebuilt.compilers.inductor import bytecode, conditions, sizes
from sgl_prebuilt.compilers.inductor.bytecode import Call
from sgl_prebuilt.compilers.inductor.conditions import Check, Frame, Sizes
from sgl_prebuilt.compilers.inductor.describing import graph_request, packages
from sgl_prebuilt.compilers.inductor.eager import is_bare
from sgl_prebuilt.compilers.inductor.scrubbing import is_private
from sgl_prebuilt.compilers.inductor.state import EVERYTHING, KIND, during, is_in_use, state
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.artifacts import TRACED_AGAIN
from sgl_prebuilt.pack.tags import running_python
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_ORIGIN, _FUNCTION = "Dynamo", "the function"
_SIZES, _CHECKS, _CODE = "sizes.pickle", "checks.pickle", "code.pickle"
_GETTING_A_VARIABLE = type(os.environ).__getitem__.__code__
_SKIP = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


class _Recorded:
    def __init__(self, found: Shipped) -> None:
        self.found = found

    @cached_property
    def sizes(self) -> Sizes:
        found: Sizes = pickle.loads(self.found.read(_SIZES))
        return found

    @cached_property
    def checks(self) -> list[Check]:
        return list(pickle.loads(self.found.read(_CHECKS)))

    def is_of(self, frame: Frame) -> bool:
        """Whether all that Dynamo guarded is as it was, apart from the sizes."""
        with suppress(Exception):  # a key in it may be of a class that is gone
            now = zip(self.checks, frame.digests(self.checks), strict=True)
            return all(check.digest == digest for check, digest in now)
        return False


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
    entries: list[str] = field(default_factory=list)
    #: Why tracing cannot be skipped next time, if it cannot.
    obstacle: str = ""
    dynamic: dict[str, Any] = field(default_factory=dict)
    symbols: dict[str, Any] = field(default_factory=dict)
    #: All that it has run. Dynamo's own list lacks the functions that have raised.
    codes: list[CodeType] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)
    guarded: _Guarded | None = None


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _signature(original).bind(*args, **kwargs).arguments
    call = Call(*(given.get(name) for name in Call._fields))  # type: ignore[arg-type]
    frame, compared = Frame(call.globals, call.locals), []
    for trace in _recorded(broker.shelves, call.code):
        _install_imports(trace, call)
        if (found := sizes.misfits(trace.sizes, frame)) is not None:
            compared.append((trace, found))
    fitting = [trace for trace, found in compared if not found]
    fitting.sort(key=lambda t: t.sizes.inherited != sizes.inherited(t.sizes.layouts, frame))
    same = next((trace for trace in fitting if trace.is_of(frame)), None)
    if same and (result := _skip_tracing(same, call)):
        return result
    miss = sizes.miss_of([found for _, found in compared]) if compared and not fitting else None
    if miss and _runs_eagerly(call, miss, min((found for _, found in compared), key=len)):
        return ConvertFrameReturn(frame_exec_strategy=_SKIP, apply_to_code=False)

    model = same or next(iter(fitting), None)
    tracing = Tracing(
        frame, *((model.sizes, model.found.artifact.parents) if model else (None, ()))
    )
    facts = bytecode.facts_of(call) if broker.recording else {}
    with during(tracing=tracing, size_miss=miss):
        result = original(*args, **kwargs)
    if tracing.guarded and result.guarded_code:
        _keep(call, tracing, tracing.guarded, result.guarded_code.code, facts)
    return result


_signature = cache(inspect.signature)


@cache
def _recorded(shelves: Any, code: CodeType) -> list[_Recorded]:
    """The most specialised first."""
    digest = code_digest(code)
    shipped = (f for f in shelves.of_kind(KIND) if f.artifact.inputs.get(_FUNCTION) == digest)
    traces = [
        _Recorded(found)
        for found in shipped
        if found.artifact.packages == packages() and _SIZES in found.artifact.files
    ]
    with suppress(Exception):  # as in `is_of`
        return sorted(traces, key=lambda trace: len(set(trace.sizes.symbols.values())))
    return []


def _install_imports(trace: _Recorded, call: Call) -> None:
    """As tracing would. A module of the program's is not imported, which may have side effects."""
    call.globals[conditions.BUILTINS] = call.builtins
    for alias, name in trace.sizes.imports.items():
        if name in sys.modules or name.startswith("torch."):
            call.globals[alias] = import_module(name)


def _skip_tracing(trace: _Recorded, call: Call) -> Any:
    found = trace.found
    if _CODE not in found.artifact.files or any(shortcuts.changes(found)):
        return None
    try:
        with during(graph_name=found.artifact.name):
            return bytecode.load(found.read(_CODE), trace.sizes, trace.checks, call)
    except UnsupportedError:
        raise
    except Exception:  # then Dynamo traces, and reports whatever is really wrong
        return None


#: For each function, the arguments whose sizes have been reported.
_reported: set[tuple[CodeType, tuple[str, ...]]] = set()


def _runs_eagerly(call: Call, miss: Any, found: list[sizes.Misfit]) -> bool:
    """With no tracing, which would hold a request up, and whose result would hide later graphs."""
    if broker.context.strict or not is_bare() or call.one_graph:
        return False
    if (event := (call.code, tuple(misfit.subject for misfit in found))) not in _reported:
        _reported.add(event)
        with during(graph_name=f"{EVERYTHING}({call.code.co_name})"):
            broker.miss(graph_request(), miss)
    # Dynamo has counted this call as a compilation, of which it allows only so many.
    convert_frame.FRAME_COMPILE_COUNTER[call.compile_id.frame_id] -= 1
    del dynamo_tls.traced_frame_infos[-1:]
    return True


def _keep(
    call: Call, tracing: Tracing, guarded: _Guarded, code: CodeType, facts: dict[str, str]
) -> None:
    with suppress(Exception):  # a program is not to fail for being watched
        files = {
            _SIZES: conditions.pickled(guarded.sizes),
            _CHECKS: conditions.pickled(guarded.checks),
        }
        inputs = {_FUNCTION: code_digest(call.code), "the sizes": opaque(_outline(guarded.sizes))}
        inputs["the graphs"] = opaque(repr(graphs := sorted(set(tracing.graphs))))
        named = KIND, f"{EVERYTHING}({call.code.co_name})", _ORIGIN, inputs, packages()
        request, shown = Request(*named, python=running_python()), dict(inputs)
        try:
            files[_CODE] = bytecode.saved(code, tracing, guarded.outputs, guarded.checks, facts)
        except UnsupportedError as error:
            shown[TRACED_AGAIN] = str(error)
        if any(is_private(files[name], tracing.codes) for name in (_SIZES, _CHECKS)):
            files, shown[TRACED_AGAIN] = {}, "it names a path or an environment variable's value"
        shortcuts.keep(request, files, guarded.read, shown, graphs)


def _outline(found: Sizes) -> str:
    layouts = [(source.name, *rest) for source, *rest in found.layouts]
    return repr([layouts, found.guards, found.integers])


def _build_guards(
    original: Callable[..., None], manager: Any, code: Any, output: Any, *args: Any, **kw: Any
) -> None:
    original(manager, code, output, *args, **kw)
    if not (broker.recording and (tracing := state.tracing) and tracing.graphs):
        return
    with suppress(Exception):  # as in `_keep`
        imports = conditions.imports_of(output)
        checks = conditions.checks_of(output, tracing.frame, tracing.codes)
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
            {name: str(symbol) for name, symbol in tracing.symbols.items()},
            imports,
            sizes.inherited(layouts, tracing.frame),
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
    tracing = state.tracing
    wanted = tracing.model.symbols.get(source.name) if tracing and tracing.model else None
    if wanted and DimDynamic.DUCK in (
        kw.get("dynamic_dim", DimDynamic.DUCK) if not args else args[0],
    ):
        env.val_to_var.pop(val, None)
        if shared := [symbol for symbol in tracing.symbols.values() if str(symbol) == wanted]:
            env.val_to_var[val] = shared[0]
    symbol = original(env, val, source, *args, **kw)
    if tracing and symbol.is_Symbol:
        tracing.symbols[source.name] = symbol
    return symbol


def _enter_function(original: Callable[..., None], frame: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo has no guard for a variable that is unset, or that is read with `os.getenv`."""
    original(frame, *args, **kwargs)
    if broker.recording and (tracing := state.tracing):
        tracing.codes.append(frame.f_code)
        if frame.f_code is _GETTING_A_VARIABLE:
            if (name := frame.symbolic_locals["key"]).is_python_constant():
                tracing.variables.add(str(name.as_python_constant()))
            else:
                tracing.obstacle = "it reads a variable whose name is not known"


def _run_as_constant(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if state.tracing:
        state.tracing.obstacle = "it assumes that a function's result is constant"
    return original(*args, **kwargs)


_TRANSLATOR = "torch._dynamo.symbolic_convert"
PATCHES = [
    Patch(module, name, around(wrapper), parameters, when=is_in_use)
    for module, name, wrapper, parameters in (
        ("torch._dynamo.convert_frame", "_compile", _compile, ["compiler_fn", "compile_id"]),
        ("torch._dynamo.guards", "CheckFunctionManager.__init__", _build_guards, ["output_graph"]),
        ("torch._dynamo.pgo", "update_automatic_dynamic", _what_is_dynamic, ["entry"]),
        ("torch.fx.experimental.symbolic_shapes", "ShapeEnv.create_symbol", _create_symbol, ()),
        (_TRANSLATOR, "InstructionTranslatorBase.__init__", _enter_function, ["symbolic_locals"]),
        ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", _run_as_constant, ()),
    )
]
