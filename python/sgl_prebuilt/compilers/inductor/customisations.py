"""What the program and its libraries have changed in torch's compiler, and torch's key leaves out.

That is lowerings, decompositions, patterns, backends, and any function that has been replaced.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._inductor.pattern_matcher import PatternMatcherPass
from torch._inductor.virtualized import V

from sgl_prebuilt.compilers.inductor.fingerprints import UNKNOWN, fingerprint
from sgl_prebuilt.compilers.inductor.ownership import (
    is_foreign,
    leads_to_foreign,
    stock,
    wrapped_by,
)

#: The modules that generate code, without those that only cache, run or report it.
_GENERATING = re.compile(
    r"torch\.(_decomp|_refs|_prims|_meta_registrations|_subclasses\.fake_impls"
    r"|_inductor(?!\.(runtime|codecache|async_compile|compile_worker|standalone_compile"
    r"|cudagraph|remote_cache|metrics|debug|config)))"
)
_TRACING = re.compile(
    r"torch($|\.(functional|nn\.functional|_tensor)$|\._functorch(?!.*(cache|config))"
    r"|\._subclasses\.(functional_tensor|fake_tensor)$|\.fx\.experimental\.proxy_tensor$)"
)
_TABLES = {
    "lowering": (lowering, "lowerings"),
    "user lowering": (lowering, "user_lowerings"),
    "layout constraint": (lowering, "_maybe_layout_constraints"),
    "decomposition": (decomposition, "decompositions"),
}
_REGISTERED_AT = re.compile(r"registered at (.+?\.py|<\w+>):\d+")
_ABSENT = object()
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodDescriptorType

#: For each table, the entries that Inductor has added while compiling. A served process lacks them.
_added: dict[str, dict[Any, Any]] = {name: {} for name in _TABLES}
#: By identity. Each object is kept, so that no other takes its address.
_outlines: dict[int, tuple[Any, str]] = {}


def customisations() -> dict[str, str]:
    """Those that may change Inductor's code for a graph of ATen ops."""
    facts = _replaced(_GENERATING, with_registries=True)
    for name, table in _tables():
        own = _added[name]
        facts |= _table(name, {op: f for op, f in table.items() if own.get(op, _ABSENT) is not f})
    if is_foreign(V.choices):
        facts["Inductor's handler of choices"] = fingerprint(V.choices)
    return facts


def tracing_customisations(decompositions: dict[Any, Any] | None) -> dict[str, str]:
    facts = _replaced(_TRACING, with_registries=False)
    facts |= _table("traced decomposition", decompositions or {})
    facts |= dict(_overridden_ops()) | {"the aliases of torch's functions": _aliases()}
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    modes += torch.overrides._get_current_function_mode_stack()
    return facts | {"the active modes": fingerprint(list(filter(is_foreign, modes)))}


@contextmanager
def ignoring_additions() -> Iterator[None]:
    """Inductor gives an op with no lowering a fallback when it first meets one."""
    before = {name: set(table) for name, table in _tables()}
    try:
        yield
    finally:
        for name, table in _tables():
            new = {op: table[op] for op in table.keys() - before[name]}
            _added[name] |= {op: f for op, f in new.items() if not leads_to_foreign(f)}


def _tables() -> Iterator[tuple[str, dict[Any, Any]]]:
    return ((name, getattr(*place, {})) for name, place in _TABLES.items())


def _table(name: str, table: dict[Any, Any]) -> dict[str, str]:
    """Torch's own entries count too, since a program can remove one, or give it to another op."""
    facts, own = {}, []
    for op, function in table.items():
        if leads_to_foreign(function):
            facts[f"the {name} of {_outline(op)}"] = fingerprint(function)
        else:
            own.append(_outline(op) + _outline(function))
    return facts | {f"Inductor's table of {name}s": fingerprint("\n".join(sorted(own)))}


def _outline(value: Any) -> str:
    """Tells torch's own ops and functions apart, far more quickly than a fingerprint would."""
    if known := _outlines.get(id(value)):
        return known[1]
    if _is_op(value) or type(value) in (bool, int, float, str, torch.dtype):
        text = str(value)
    elif callable(value):
        code = getattr(value, "__code__", None)
        text = f"{code.co_name}:{code.co_firstlineno}" if code else getattr(value, "__name__", "")
        _outlines[id(value)] = value, text  # already now, since a closure may hold itself
        if inner := ",".join(map(_outline, wrapped_by(value))):
            text += f"({inner})"
    else:
        return ""  # the rest of what torch's closures hold is its working state
    _outlines[id(value)] = value, text
    return text


def _is_op(op: Any) -> bool:
    return isinstance(op, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def _replaced(modules: re.Pattern[str], with_registries: bool) -> dict[str, str]:
    """Torch imports its modules as it needs them, so neither they nor their own code may count."""
    found = defaultdict(set)
    tables = {id(table) for _, table in _tables()}
    for module in filter(modules.match, list(sys.modules)):
        names = dict(getattr(sys.modules[module], "__dict__", {}))
        for name, value in names.items():
            if issubclass(type(value), type) and value.__module__ == module:
                for member, code in _unseen(vars(value)):
                    if (callable(code) or wrapped_by(code)) and leads_to_foreign(code):
                        found[f"{name}.{member}"].add(fingerprint(code))
        for name, value in _unseen(names):
            if callable(value):
                foreign = [value] if leads_to_foreign(value) else []
            else:
                foreign = (
                    [*_registered(value)] if with_registries and id(value) not in tables else []
                )
            found[name].update([fingerprint(foreign)] if foreign else [])
    return {f"torch's {name}": " ".join(sorted(d, reverse=True)) for name, d in found.items() if d}


def _aliases() -> str:
    """One of torch's functions may have been put in the place of another."""
    owners = torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft
    pairs = ((name, value) for owner in owners for name, value in list(vars(owner).items()))
    named = (f"{n} {v.__name__}" for n, v in pairs if type(v) in _FUNCTIONS and v.__name__ != n)
    return fingerprint("\n".join(sorted(named)))


def _unseen(names: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return [
        pair for pair in names.items() if id(pair[1]) not in stock and pair[0] != "__builtins__"
    ]


def _registered(value: Any, key: Any = None) -> Iterator[Any]:
    """The foreign entries of a table or a pass, each with what it is registered for."""
    if isinstance(value, PatternMatcherPass):
        value = value.patterns
    if isinstance(value, dict):
        for inner_key, inner in _unseen(value):
            yield from _registered(inner, inner_key)
    elif type(value) in (list, tuple):
        for inner in value:
            yield from () if id(inner) in stock else _registered(inner, key)
    elif callable(value):
        yield from [(key, value)] if leads_to_foreign(value) else ()
    elif hasattr(type(value), "__dataclass_fields__"):  # a pattern, or a backend's classes
        fields = filter(callable, getattr(value, "__dict__", {}).values())
        if any(map(leads_to_foreign, [*fields, value])):  # in this order, as that may mark it stock
            yield key, value


def _overridden_ops() -> Iterator[tuple[str, str]]:
    """Python kernels for torch's own ops. The dispatcher does not give their code back."""
    for key in _foreign_kernels(frozenset(torch.library._impls)):
        yield f"the kernel of {key}", f"{UNKNOWN}it is the program's own"
    for packet in filter(_is_op, list(vars(torch.ops.aten).values())):
        for op in list(vars(packet).values()):
            if isinstance(op, torch._ops.OpOverload) and (op.py_kernels or op.python_key_table):
                kernels = (*op.py_kernels.values(), *op.python_key_table.values())
                if foreign := list(filter(leads_to_foreign, kernels)):
                    yield f"a Python kernel of {op}", fingerprint(foreign)


@lru_cache(maxsize=1)
def _foreign_kernels(keys: frozenset[str]) -> list[str]:
    found, own = [], f"{Path(torch.__file__).parent}/"
    for key in keys:
        namespace, op, dispatch_key = key.split("/")
        if namespace == "aten" and dispatch_key != "Meta":
            files = _REGISTERED_AT.findall(torch._C._dispatch_dump(f"aten::{op}"))
            found += [key] if not all(file.startswith(own) for file in files) else []
    return found
