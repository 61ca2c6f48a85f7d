"""Describes a live Python object in a text that is the same in every process and folder."""

import enum
import hashlib
import re
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice)
#: Of torch. Their texts say all about them.
_NAMED = ("dtype", "device", "layout", "Size", "OpOverload", "OpOverloadPacket")
#: The name of an environment variable that only says where things are, or what is logged.
_IDLE = re.compile(
    r"(.*_)?(DIRS?|FOLDER|PATH|HOME|ROOT|WORKSPACE_BASE|HOST|IP|PORT|URL|API_KEY)|.*_LOG(GING)?_.*"
    r"|USER|LOGNAME|TMP|TEMP|TMPDIR|PWD|TERM|COLUMNS|LINES|LANG|LC_.*|SGLPREBUILT.*"
)


def opaque(text: str | bytes) -> str:
    """As the value of a fact that may be long or private."""
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return f"#{hashlib.sha256(data).hexdigest()[:24]}"


def is_idle(name: str) -> bool:
    return bool(_IDLE.fullmatch(name))


def outline(value: Any, depth: int = 0, fields: Callable[[Any], Mapping[str, Any]] = vars) -> str:
    """Tensors go by their layouts, and objects by their classes and `depth` levels of `fields`."""
    kind, inner = type(value), partial(outline, depth=depth, fields=fields)
    if kind in _PLAIN or isinstance(value, enum.Enum):
        return repr(value)
    if kind.__module__.startswith("torch") and kind.__name__ in _NAMED:
        return str(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if kind is FunctionType:
        return (
            f"{value.__globals__.get('__name__')}.{value.__qualname__}{code_digest(value.__code__)}"
        )
    if kind in (MethodType, staticmethod, classmethod):
        return inner(value.__func__)
    if kind is property:
        return inner(value.fget)
    if kind is partial:
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, ModuleType):
        return value.__name__
    if any(base.__name__ == "TensorBase" for base in kind.__mro__):
        layout = value.dtype, value.device, value.shape, value.stride()
        return f"{kind.__name__}{inner(layout)}"
    if isinstance(value, tuple):
        return f"({','.join(map(inner, value))})"
    if depth <= 0:
        return outline(kind)
    inner = partial(inner, depth=depth - 1)
    if isinstance(value, list):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, Set):
        return f"{{{','.join(sorted(map(inner, value)))}}}"
    members = value if isinstance(value, dict) else fields(value) if kind.__dictoffset__ else {}
    pairs = sorted(f"{outline(name)}:{inner(member)}" for name, member in members.items())
    return f"{outline(kind)}{{{','.join(pairs)}}}"


def captured(function: Any, depth: int = 0) -> str:
    """What a function brings with it: its defaults, its closure and the object it is bound to."""
    if isinstance(function, partial):
        given = function.args, *function.keywords.items()
        return outline(given, depth) + captured(function.func, depth)
    held = [getattr(function, "__self__", None), getattr(function, "__defaults__", None)]
    held += (getattr(function, "__kwdefaults__", None) or {}).items()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it has no value yet
            held.append(cell.cell_contents)
    return outline(tuple(map(_by_name, held)), depth)


def _by_name(value: Any) -> Any:
    """CuTe DSL replaces the code of a function that it has wrapped, when it first traces it."""
    is_named = type(value) is FunctionType and value.__name__ != "<lambda>"
    return f"{value.__module__}.{value.__qualname__}" if is_named else value


def code_digest(code: CodeType) -> str:
    constants = (code_digest(c) if type(c) is CodeType else _constant(c) for c in code.co_consts)
    variables = code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    handlers = getattr(code, "co_exceptiontable", None)
    return opaque(repr([code.co_code, code.co_names, variables, handlers, *constants]))


def _constant(value: Any) -> str:
    return outline(value, depth=1)  # a frozenset's order differs between processes
