"""Tells torch's own code from *foreign* code, which the program or another library has supplied.

Torch's key has a digest of its own files, and knows nothing of any other code that it calls.
"""

import logging
import sys
from contextlib import suppress
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

#: Torch, what it imports, and this package, whose wrappers change no code.
_STOCK = frozenset(
    {
        *sys.stdlib_module_names,
        *("torch", "torchgen", "functorch", "triton", "sgl_prebuilt", "pybind11_builtins"),
        *("sympy", "mpmath", "numpy", "networkx", "optree", "jinja2", "filelock", "tqdm"),
        *("typing_extensions", "tabulate", "colorama"),
    }
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    partial: ("func", "args", "keywords"),
    cached_property: ("func",),
    type(cache(int)): ("__wrapped__",),
}

#: By identity, the objects that are known to lead to no foreign code. There are tens of thousands.
stock: dict[int, Any] = {}


def module_of(value: Any) -> str:
    """The one that has its code. `functools.wraps` gives a function another's `__module__`."""
    if isinstance(value, FunctionType):
        # Torch generates some methods with `exec`, in no module.
        is_method = value.__code__.co_varnames[:1] == ("self",)
        return str(value.__globals__.get("__name__", "torch" if is_method else value.__module__))
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ or module_of(value.__self__)
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_foreign(value: Any) -> bool:
    module = module_of(value)
    if module == "unittest.mock":  # whose objects answer as the program has told them to
        return not isinstance(value, type | FunctionType | ModuleType)
    is_stock = module.partition(".")[0] in _STOCK or module.startswith("namedtuple_")
    return not is_stock and not issubclass(type(value), logging.Logger)


def wrapped_by(value: Any) -> list[Any]:
    """What a decorator, a partial function or a closure holds."""
    if type(value) is not FunctionType:
        return [getattr(value, name) for name in _WRAPPERS.get(type(value), ())]
    held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            held.append(cell.cell_contents)
    return held


def modules_behind(function: Any, depth: int = 4) -> list[str]:
    """Its own, and those of the functions that it wraps. A custom op's wrapper holds the op."""
    held = [getattr(each, "_abstract_fn", each) for each in wrapped_by(function)] if depth else []
    inner = (name for each in held if callable(each) for name in modules_behind(each, depth - 1))
    return [module_of(function), *inner]


def leads_to_foreign(value: Any) -> bool:
    """Whether calling it may run foreign code, as a wrapper of torch's around a lowering does."""
    if id(value) in stock:
        return False
    reached, waiting = {}, [value]
    while waiting:
        if is_foreign(value := waiting.pop()):
            return True
        reached[id(value)] = value
        for held in wrapped_by(value):
            is_keywords = type(value) is partial and type(held) is dict
            parts = held.values() if is_keywords else held if type(held) is tuple else (held,)
            waiting += [
                p for p in parts if callable(p) and id(p) not in stock and id(p) not in reached
            ]
    stock.update(reached)
    return False
