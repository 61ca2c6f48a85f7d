"""Describes guarded values in texts that are equal only if Dynamo would treat them alike."""

import abc
import enum
import inspect
import os
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._dynamo import trace_rules

from sgl_prebuilt.capture.values import captured, code_digest, opaque, outline
from sgl_prebuilt.compilers.inductor.ownership import is_foreign

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, torch.Size)
PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_NATIVE = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
_OPS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
#: The dimensions of a graph's result that were dynamic in it, and so will be in the next graph.
WEAKLY_DYNAMIC = "_dynamo_weak_dynamic_indices", "_dynamo_propagated_dynamic_indices"
_STATIC_INPUT = "_dynamo_static_input_type"
_IMMUTABLE_TYPE = 1 << 8
_ABSENT = object()
#: Dynamo calls these methods of a class, and does not trace them.
_RUN_FOR_REAL = "__instancecheck__", "__subclasscheck__", "__subclasshook__"
_SCALARS = int, float, complex, str, bytes
_CONTAINERS = dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque
#: The other native classes whose state Dynamo reads only through sources, which it guards.
_TRANSPARENT = object, type, SimpleNamespace, MappingProxyType, ModuleType, FunctionType, MethodType
_TRANSPARENT += partial, property, CellType, threading.local, torch._C.TensorBase  # type: ignore[assignment]


class Describer:
    """For the values of one call. A method raises if it cannot cover its value."""

    def __init__(self, guarded_classes: Callable[[], list[type]]) -> None:
        self._guarded_classes = cache(guarded_classes)
        self._numbers: dict[object, int] = {}
        self._of_base = cache(_of_base)

    def identity(self, value: Any) -> str:
        """Shows which values are one object."""
        return "" if type(value) in (*PLAIN, tuple) else self._number(id(value))

    def sequence(self, value: Any) -> str:
        return f"{self._of_class(type(value))} {len(value)} {_contents(value)}"

    def attribute(self, value: Any, name: str) -> str:
        """A property is not run. Dynamo traces it, with guards."""
        if (found := inspect.getattr_static(value, name, _ABSENT)) is _ABSENT:
            found = getattr(value, name, _ABSENT)
        return "absent" if found is _ABSENT else outline(type(found))

    def instance(self, value: Any, shown: Sequence[str]) -> str:
        """With the values of the fields in `shown`."""
        fields = vars(value).items() if _is_layer(value) else ()
        hooks = [(name, len(found)) for name, found in fields if name.endswith("_hooks") and found]
        return f"{self._of_class(type(value))} {hooks} {_members(value, shown)} {_contents(value)}"

    def scalar(self, value: Any, shown: Sequence[str]) -> str:
        """Of a subclass of int, float or str. Dynamo runs the subclass's own conversion."""
        kind: Any = type(value)
        return f"{self.instance(value, shown)} {_native_base(kind)(value)!r}"

    def tensor(self, tensor: torch.Tensor, shown: Sequence[str]) -> str:
        """Its sizes and strides are among the layouts."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(type(tensor))
        marks = {name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo")}
        if marks.get(_STATIC_INPUT) == "unguarded":  # as Dynamo marks each weight that it traces
            del marks[_STATIC_INPUT]
        marks = {name: mark for name, mark in marks.items() if name not in WEAKLY_DYNAMIC}
        basics = tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, tensor.dim()
        memory = self._number(("storage", tensor.untyped_storage()._cdata)), tensor.storage_offset()
        keys = torch._C._dispatch_keys(tensor)
        return f"{self.instance(tensor, shown)} {basics} {keys} {memory} {outline(marks, 2)}"

    def constant(self, value: Any) -> str:
        """Raises TypeError for an object whose state Dynamo may have read with no guard."""
        kind = type(value)
        if kind in PLAIN or isinstance(value, _OPS):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{outline(kind)}.{value.name} {self.constant(value.value)}"
        if kind in (tuple, list, set, frozenset):  # a trace follows the order of a set, too
            return f"{kind.__name__}{list(map(self.constant, value))}"
        if kind in (dict, OrderedDict):
            return f"{kind.__name__}{self.constant(list(value.items()))}"
        if _is_layer(value):  # one with tensors raises
            return f"{self._of_class(kind)} {self.constant(vars(value))}"
        if isinstance(value, type):
            return f"{self._of_class(value)} {self._of_class(kind)} {self._subclasses(value)}"
        if isinstance(value, ModuleType):
            is_stock = not is_foreign(value)  # whose submodules come as they are imported
            return value.__name__ if is_stock else f"{value.__name__} {_members(value)}"
        if kind is CodeType:
            return code_digest(value)
        if kind is FunctionType:
            return _of_function(value)
        if isinstance(value, _NATIVE):
            owner = getattr(value, "__self__", None)
            is_free = owner is None or isinstance(owner, ModuleType | type)
            # Each of pybind11's functions has an owner. Only older releases guard torch's at all.
            is_torchs = getattr(torch._C, value.__name__, None) is value
            if is_free or is_torchs or kind is not _NATIVE[0]:
                return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        raise TypeError(kind)

    def _number(self, key: object) -> str:
        return str(self._numbers.setdefault(key, len(self._numbers)))

    def _of_class(self, kind: type) -> str:
        return " ".join(map(self._of_base, kind.__mro__))

    def _subclasses(self, kind: type) -> list[bool]:
        """An abstract class has some that do not inherit from it."""
        hooks = (inspect.getattr_static(kind, name, None) for name in _RUN_FOR_REAL)
        if any(is_foreign(getattr(hook, "__func__", hook)) for hook in hooks):
            raise TypeError(kind)
        if not isinstance(kind, abc.ABCMeta):
            return []
        others = *PLAIN, *_CONTAINERS, torch.Tensor, *self._guarded_classes()
        return [issubclass(other, kind) for other in others]


def fields_of(value: Any) -> Mapping[str, Any]:
    if isinstance(value, type):
        return {}
    own: Mapping[str, Any] = getattr(value, "__dict__", {})
    slots = {}
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):  # it has no value
            slots[name] = slot.__get__(value)
    return {**own, **slots} if slots else own


@cache
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [
        pair for base in bases for pair in base.items() if type(pair[1]) is MemberDescriptorType
    ]


def _contents(value: Any) -> str:
    """What a native base class holds. A parser of configuration files may subclass float."""
    kind: Any = type(value)
    if kind in (*PLAIN, *_CONTAINERS):  # Dynamo guards these itself, or they are dynamic
        return ""
    base = _native_base(kind)
    if base in _SCALARS:
        return str(base.__repr__(value))
    if base in _CONTAINERS:
        items = dict.values(value) if isinstance(value, dict) else base.__iter__(value)
        return repr([repr(item) if isinstance(item, _SCALARS) else "" for item in items])
    if base not in _TRANSPARENT:
        raise TypeError(kind)
    return ""


@cache
def _native_base(kind: type) -> Any:
    """The first class that makes its instances with native code."""
    makers = ((base, vars(base).get("__new__")) for base in kind.__mro__)
    return next(base for base, new in makers if type(new) is BuiltinFunctionType)


def _members(value: Any, shown: Sequence[str] = ()) -> str:
    """Dynamo often has no guard for a key or an attribute that it has found to be absent."""
    if value is sys.modules or value is vars(os.environ).get("_data"):
        return ""
    keys = outline(tuple(value)) if isinstance(value, dict | set | frozenset) else ""
    own = fields_of(value)
    names = [name for name in own if not name.startswith("__") and "dynamo" not in name]
    for table in ("_parameters", "_buffers", "_modules") if _is_layer(value) else ():
        names += own[table]
    return f"{keys} {names} {[outline(own.get(name)) for name in shown]}"


def _of_function(function: Any) -> str:
    marks = sorted(vars(function))
    tables = trace_rules._allowed_callable_ids, trace_rules._disallowed_callable_ids
    rules = [id(function) in table for table in tables]
    return f"{outline(function)} {function.__name__} {captured(function)} {marks} {rules}"


def _of_base(kind: type) -> str:
    """With its methods, which Dynamo takes to stay as they are."""
    members = {} if kind.__flags__ & _IMMUTABLE_TYPE else vars(kind)
    described = sorted(filter(None, map(_of_member, members.items())))
    return opaque(repr([outline(kind), kind.__name__, *described]))


def _of_member(pair: tuple[str, Any]) -> str:
    name, member = pair
    inner = member.__func__ if type(member) in (staticmethod, classmethod) else member
    inner = inner.fget if type(inner) is property else inner
    if type(inner) is FunctionType:
        return f"{name} {_of_function(inner)}"
    if isinstance(inner, _NATIVE):
        return f"{name} {inner.__qualname__}"
    # Python and Dynamo add notes as they go, and a dataclass's docstring may hold an address.
    is_data = type(inner) in (*PLAIN, tuple) and name != "__doc__"
    is_a_note = (name.startswith("__") and not is_data) or "dynamo" in name
    return "" if is_a_note else f"{name} {outline(inner)}"


def _is_layer(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)
