"""Digests of Python objects: the same in every process, and covering all that their code reads."""

import dis
import enum
import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Set
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from sgl_prebuilt.compilers.inductor.ownership import is_foreign, module_of, wrapped_by
from sgl_prebuilt.compilers.inductor.state import state

#: In place of a digest, if none could cover everything. The reason follows it.
UNKNOWN = "unknown: "
_MAX_OBJECTS = 5000
_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
#: Through these, code can read something that it does not name.
_OUTSIDE = frozenset(
    {
        *("os", "posix", "sys", "io", "_io", "pathlib", "glob", "shutil", "tempfile", "importlib"),
        *("time", "datetime", "random", "_random", "uuid", "socket", "subprocess", "ctypes"),
        *("platform", "threading", "_thread", "contextvars", "_contextvars", "weakref"),
    }
)
_OUTSIDE_NAMES = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_OUTSIDE_NAMES |= {"get_rank", "get_world_size"}
_HEAP_TYPE_FIELDS = ("__dict__", "__weakref__", "__doc__", "__module__", "_abc_impl")
_HEAP_TYPE_FIELDS += ("__firstlineno__", "__annotations__", "__dataclass_fields__")  # type: ignore[assignment]


class _Unknowable(Exception):
    """Names what no digest can cover."""


def fingerprint(value: Any) -> str:
    """Starts with `#`, or with UNKNOWN."""
    walk = _Walk()
    try:
        walk.add(value)
    except _Unknowable as error:
        return f"{UNKNOWN}it reads {error}"
    except Exception:  # the objects are anyone's, and so is what their methods raise
        return f"{UNKNOWN}it reads an object that cannot be inspected"
    return f"#{walk.sha256.hexdigest()[:24]}"


def guarded(facts: Callable[[], dict[str, str]]) -> dict[str, str]:
    """These read private state. If a release has moved some, the key is incomplete."""
    try:
        return facts()
    except Exception as error:
        return {"the compiler's state": f"{UNKNOWN}reading it raised {type(error).__name__}"}


def tensor_digest(tensor: torch.Tensor) -> str:
    """Of its values."""
    with _disable_current_modes():
        plain = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
        data = plain.flatten().clone(memory_format=torch.contiguous_format).untyped_storage()
        return hashlib.sha256(_memory_of(data)).hexdigest()[:24]


def _memory_of(storage: torch.UntypedStorage) -> Any:
    import ctypes  # since torch may have no numpy

    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr() or 1)


class _Walk:
    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()
        #: By identity: each object's number, and the object, so that no other takes its address.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, enum.Enum):
            self._write(repr(value))
        elif type(value) is not tuple and id(value) in self._seen:
            self._write(f"object {self._seen[id(value)][0]}")
        elif len(self._seen) > _MAX_OBJECTS:
            raise _Unknowable(f"more than {_MAX_OBJECTS} objects")
        else:
            if type(value) is not tuple:  # which Python may or may not share
                self._seen[id(value)] = len(self._seen), value
            self._write(f"({type(value).__qualname__}")
            for part in self._parts(value):
                self.add(part)
            self._write(")")

    def _write(self, text: str) -> None:
        self.sha256.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            yield str(value)
        elif isinstance(value, torch.Tensor):
            yield from (value.dtype, value.device, str(value.shape), str(value.stride()))
            yield None if isinstance(value, FakeTensor) or value.is_meta else tensor_digest(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
            yield value.co_argcount, value.co_kwonlyargcount, value.co_flags
            yield getattr(value, "co_exceptiontable", None)
        elif isinstance(value, FunctionType | BuiltinFunctionType | type | ModuleType):
            yield from self._definition(value)
        elif inner := wrapped_by(value):
            yield from inner
        elif not isinstance(value, logging.Logger):
            yield from self._instance(value)

    def _definition(self, value: Any) -> Iterator[Any]:
        module = module_of(value)
        if module.partition(".")[0] in _OUTSIDE:
            raise _Unknowable(f"the module {module}")
        if not is_foreign(value) or module.partition(".")[0] == state.trusted:
            yield module, getattr(value, "__qualname__", "")
            # The rest of what torch's own closures hold is its working state.
            yield from (each for each in wrapped_by(value) if _is_argument(each))
        elif isinstance(value, FunctionType):
            yield value.__code__
            yield from (*wrapped_by(value), *_globals_read(value))
            yield {name: v for name, v in vars(value).items() if name != "__wrapped__"}
        elif isinstance(value, type) and any(map(_is_python, vars(value).values())):
            yield value.__bases__
            yield {k: v for k, v in vars(value).items() if k not in _HEAP_TYPE_FIELDS}
        elif isinstance(value, ModuleType):
            yield {
                k: v for k, v in vars(value).items() if not k.startswith("__") or k == "__getattr__"
            }
        else:
            raise _Unknowable(f"native code of {module}")

    def _instance(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if module_of(value).partition(".")[0] == state.trusted:
            # Its settings are among the facts, but it may hold a function of the program's.
            fields = getattr(value, "__dict__", {}).values()
            held = (each for f in fields for each in (f if type(f) in (list, tuple) else [f]))
            yield from filter(callable, held)
            return
        if isinstance(value, Set):
            yield from sorted(map(_certain, value))
        elif isinstance(value, Mapping):
            yield from (part for pair in value.items() for part in pair)
        elif isinstance(value, tuple | list):
            yield from value
        elif module_of(value) in ("typing", "types") or _is_descriptor(value):
            yield str(value)
        elif module_of(value).startswith(("sympy", "torch._C")) and " at 0x" not in repr(value):
            yield repr(value)
        else:
            yield value.__reduce_ex__(2)[1:3]  # the state that a copy of it would get
            return
        yield getattr(value, "__dict__", None)


def _certain(value: Any) -> str:
    if (text := fingerprint(value)).startswith(UNKNOWN):
        raise _Unknowable(text.partition("it reads ")[2])
    return text


def _is_argument(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_argument, value.values() if type(value) is dict else value))
    return type(value) in _PLAIN or isinstance(value, enum.Enum) or callable(value)


def _is_python(member: Any) -> bool:
    """A class that is written in C has no such member."""
    return isinstance(member, FunctionType) or type(member).__name__ == "getset_descriptor"


def _is_descriptor(value: Any) -> bool:
    return module_of(value) == "builtins" and type(value).__name__.endswith("_descriptor")


def _globals_read(function: FunctionType) -> Iterator[Any]:
    for instruction in _instructions(function.__code__):
        name = instruction.argval
        if instruction.opcode in dis.hasname and name in _OUTSIDE_NAMES:
            raise _Unknowable(f"{name}()")
        if instruction.opname == "IMPORT_NAME":
            package = name.partition(".")[0]
            if package in _OUTSIDE or is_foreign(ModuleType(package)):
                raise _Unknowable(f"a module that {function.__name__} imports as it runs")
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            yield function.__globals__[name]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
