"""Finds the recorded trace that is valid for a call.

What Dynamo makes dynamic depends on the sizes that it has met so far. A served call is traced as
the recorded one with its sizes was, so the order of the calls does not decide which graph it needs.
"""

import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from types import CodeType
from typing import Any

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import config, convert_frame
from torch._dynamo.eval_frame import dynamo_tls
from torch._dynamo.types import ConvertFrameReturn

from sgl_prebuilt.capture import shortcuts
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.values import code_digest
from sgl_prebuilt.compilers.inductor.describing import graph_request, packages
from sgl_prebuilt.compilers.inductor.eager import is_bare
from sgl_prebuilt.compilers.inductor.state import EVERYTHING, KIND, during, is_in_use
from sgl_prebuilt.compilers.inductor.traces import bytecode, conditions, sizes
from sgl_prebuilt.compilers.inductor.traces.bytecode import Call
from sgl_prebuilt.compilers.inductor.traces.conditions import Check, Frame, Sizes
from sgl_prebuilt.compilers.inductor.traces.watching import (
    CHECKS,
    CODE,
    FUNCTION,
    SIZES,
    Tracing,
    keep,
)
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_SKIP = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)


class _Recorded:
    def __init__(self, found: Shipped) -> None:
        self.found = found

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.from_bytes(self.found.read(SIZES))

    @cached_property
    def checks(self) -> list[Check]:
        return list(map(Check._make, pickle.loads(self.found.read(CHECKS))))

    def is_of(self, frame: Frame) -> bool:
        """Whether all that Dynamo guarded is as it was, apart from the sizes."""
        with suppress(Exception):  # a key in it may be of a class that is gone
            now = zip(self.checks, frame.digests(self.checks), strict=True)
            return all(check.digest == digest for check, digest in now)
        return False

    def followed_by(self, frame: Frame) -> Tracing:
        own = self.sizes if sizes.bases_fit(self.sizes, frame) else sizes.without_bases(self.sizes)
        return Tracing(frame, own, self.found.artifact.parents)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = _signature(original).bind(*args, **kwargs).arguments
    call = Call(*(given.get(name) for name in Call._fields))  # type: ignore[arg-type]
    frame, compared = Frame(call.globals, call.locals), []
    for trace in _recorded(broker.shelves, call.code):
        _install_imports(trace, call)
        if (found := sizes.misfits(trace.sizes, frame)) is not None:
            compared.append((trace, found))
    fitting = [trace for trace, found in compared if not found]
    fitting.sort(key=lambda t: not sizes.bases_fit(t.sizes, frame))
    fitting.sort(key=lambda t: t.sizes.inherited != sizes.inherited(t.sizes.layouts, frame))
    fitting.sort(key=lambda t: t.sizes.assumes_static != config.assume_static_by_default)
    same = next((trace for trace in fitting if trace.is_of(frame)), None)
    if same and sizes.bases_fit(same.sizes, frame) and (result := _skip_tracing(same, call)):
        return result
    miss = sizes.miss_of([found for _, found in compared]) if compared and not fitting else None
    if miss and _runs_eagerly(call, miss, min((found for _, found in compared), key=len)):
        return ConvertFrameReturn(frame_exec_strategy=_SKIP, apply_to_code=False)

    model = same or next(iter(fitting), None)
    tracing = model.followed_by(frame) if model else Tracing(frame, None, ())
    facts = bytecode.facts_of(call) if broker.recording else {}
    with during(tracing=tracing, size_miss=miss):
        result = original(*args, **kwargs)
    if tracing.guarded and result.guarded_code:
        keep(call, tracing, tracing.guarded, result.guarded_code.code, facts)
    return result


_signature = cache(inspect.signature)


@cache
def _recorded(shelves: Any, code: CodeType) -> list[_Recorded]:
    """The most specialised first."""
    digest = code_digest(code)
    shipped = (f for f in shelves.of_kind(KIND) if f.artifact.inputs.get(FUNCTION) == digest)
    traces = [
        _Recorded(found)
        for found in shipped
        if found.artifact.packages == packages() and SIZES in found.artifact.files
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
    if CODE not in found.artifact.files or any(shortcuts.changes(found)):
        return None
    try:
        with during(graph_name=found.artifact.name):
            return bytecode.load(found.read(CODE), trace.sizes, trace.checks, call)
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


_ARGUMENTS = "compiler_fn", "compile_id"
PATCHES = [
    Patch("torch._dynamo.convert_frame", "_compile", around(_compile), _ARGUMENTS, when=is_in_use)
]
