"""Dynamo's guards for one trace, in a form that another process can evaluate.

Many guards compare addresses, and some are left out because nothing changes within a process. So
each guarded value is described in full, and only a digest of that is stored.
"""

import enum
import io
import os
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards, trace_rules
from torch._dynamo.source import GlobalSource
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from sgl_prebuilt.capture.values import captured, code_digest, opaque, outline
from sgl_prebuilt.compilers.inductor.ownership import is_foreign

#: Dynamo puts the builtins among a function's globals, under a name that differs in each process.
BUILTINS = "__sgl_prebuilt_builtins"
#: For each such name in this process, the one that is stored.
_stable_names: dict[str, str] = {}
#: In place of a description that could not cover the value.
UNKNOWN = "?"
#: These guard no value. The facts of a shortcut cover them.
AMBIENT = frozenset(
    {"GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "GRAD_MODE", "SHAPE_ENV"}
    | {"DETERMINISTIC_ALGORITHMS", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE"}
)
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, torch.Size)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_NATIVE = BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
_OPS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
#: The dimensions of a graph's result that were dynamic in it, and so will be in the next graph.
WEAKLY_DYNAMIC = "_dynamo_weak_dynamic_indices"
_STATIC_INPUT = "_dynamo_static_input_type"
_IMMUTABLE_TYPE = 1 << 8


class Check(NamedTuple):
    source: Source
    #: The name of Dynamo's guard, and its further arguments.
    kind: str
    keywords: dict[str, Any]
    #: Those of the value's fields that the traced code names, and that have no guard of their own.
    fields: tuple[str, ...] = ()
    digest: str = ""


class Layout(NamedTuple):
    """Of a tensor, with None for what is dynamic."""

    source: Source
    size: tuple[int | None, ...]
    stride: tuple[int | None, ...]


@dataclass(frozen=True)
class Sizes:
    """Which sizes a trace is valid for, and how Dynamo came to make some of them dynamic."""

    layouts: list[Layout]
    #: Python expressions about the dynamic sizes.
    guards: list[str]
    #: The integer arguments that are constants in it.
    integers: dict[str, int]
    #: By the name of a source: Dynamo's state for it, and the symbol that it got.
    dynamic: dict[str, Any]
    symbols: dict[str, str]
    #: The module behind each global through which Dynamo reaches another file's.
    imports: dict[str, str]
    #: For each layout, what `sizes.inherited` gave.
    inherited: list[list[int]]


class Frame:
    """A call that Dynamo is asked to trace."""

    def __init__(self, globals: dict[str, Any], locals: Mapping[str, Any]) -> None:
        self.scope = {"G": globals, "L": locals}
        self._helpers = {**SYMPY_INTERP, **guards._get_closure_vars()}
        self._values: dict[Source, Any] = {}
        self._of_base = cache(_of_base)

    def value(self, source: Source) -> Any:
        return source.get_value(self.scope, self._helpers, self._values)

    def values(self) -> list[Any]:
        """All that have been asked for, and the objects on the way to them."""
        return list(self._values.values())

    def satisfies(self, guard: str) -> bool:
        return bool(eval(_compiled(guard), self._helpers | self.scope))

    def digests(self, checks: list[Check]) -> Iterator[str]:
        numbers: dict[object, int] = {}  # which show what is shared
        for check in checks:
            try:
                text = self._describe(check, self.value(check.source), numbers)
            except Exception:  # the objects are anyone's
                text = "absent" if check.kind == "HASATTR" else UNKNOWN
            yield text if text == UNKNOWN else opaque(text)

    def _describe(self, check: Check, value: Any, numbers: dict[object, int]) -> str:
        keywords = check.keywords
        match check.kind:
            case "HASATTR":
                return "present"
            case "NOT_NONE_MATCH":
                return str(value is None)
            case "NOT_PRESENT_IN_GENERIC_DICT":
                return str(keywords["attr"] in vars(value))
            case "DICT_CONTAINS" | "DICT_NOT_CONTAINS" | "SET_CONTAINS" | "SET_NOT_CONTAINS":
                return str(keywords["key"] in value)
            case "DUPLICATE_INPUT":
                return str(value is self.value(keywords["source_b"]))
            case "SEQUENCE_LENGTH" | "EMPTY_NN_MODULE_HOOKS_DICT":
                return f"{self._of_class(type(value))} {len(value)}"
            case "DICT_KEYS_MATCH" | "MAPPING_KEYS_CHECK":
                return f"{self._of_class(type(value))} {self._constant(list(value))}"
            case "TYPE_MATCH":
                members = _members(value, check.fields)
                return f"{self._of_class(type(value))} {_of_instance(value, numbers)} {members}"
            case "TENSOR_MATCH":
                return f"{self._of_class(type(value))} {_of_tensor(value, numbers)}"
            case "EQUALS_MATCH" | "CONSTANT_MATCH" | "BOOL_MATCH" | "NONE_MATCH":
                return self._constant(value)
            case "ID_MATCH" | "CLOSURE_MATCH" | "FUNCTION_MATCH" | "BUILTIN_MATCH":
                return self._constant(value)
            case "CLASS_MATCH" | "MODULE_MATCH":
                return self._constant(value)
        return UNKNOWN

    def _of_class(self, kind: type) -> str:
        return " ".join(map(self._of_base, kind.__mro__))

    def _constant(self, value: Any) -> str:
        """Raises TypeError for an object whose state Dynamo may have read with no guard."""
        kind = type(value)
        if kind in _PLAIN or isinstance(value, _OPS):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{outline(kind)}.{value.name} {self._constant(value.value)}"
        if kind in (tuple, list, set, frozenset):
            items = list(map(self._constant, value))
            return f"{kind.__name__}{items if kind in (tuple, list) else sorted(items)}"
        if kind in (dict, OrderedDict):
            return f"{kind.__name__}{self._constant(list(value.items()))}"
        if _is_layer(value):  # one with tensors raises
            return f"{self._of_class(kind)} {self._constant(vars(value))}"
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):
            is_stock = not is_foreign(value)  # whose submodules come as they are imported
            return value.__name__ if is_stock else f"{value.__name__} {_members(value)}"
        if kind is CodeType:
            return code_digest(value)
        if kind is FunctionType:
            return _of_function(value)
        if isinstance(value, _NATIVE):
            owner = getattr(value, "__self__", None)
            if owner is None or isinstance(owner, ModuleType | type) or kind is not _NATIVE[0]:
                return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        raise TypeError(kind)


def checks_of(output: Any, frame: Frame, traced: Sequence[CodeType]) -> list[Check]:
    """`output` is Dynamo's OutputGraph. Each gets the digest that it has for this frame."""
    found, guarded = [], {guard.name for guard in output.guards}
    named = {
        name for code in traced for name in (*code.co_names, *code.co_consts) if type(name) is str
    }
    for guard in sorted(output.guards, key=lambda g: (renamed(g.name), g.create_fn_name())):
        if (kind := guard.create_fn_name()) not in AMBIENT:
            keywords = getattr(guard.create_fn, "keywords", {})
            kept = {n: v for n, v in keywords.items() if n not in ("value", "recompile_hint")}
            own = _fields(frame.value(guard.originating_source)) if kind == "TYPE_MATCH" else {}
            unguarded = (n for n in named & own.keys() if f"{guard.name}.{n}" not in guarded)
            found.append(Check(guard.originating_source, kind, kept, tuple(sorted(unguarded))))
    return [c._replace(digest=text) for c, text in zip(found, frame.digests(found), strict=True)]


def guard_of(check: Check) -> Any:
    create = getattr(guards.GuardBuilder, check.kind)
    return check.source.make_guard(partial(create, **check.keywords) if check.keywords else create)


def imports_of(output: Any) -> dict[str, str]:
    """Also those modules that Dynamo has named after their addresses, which get stable names."""
    imports = dict(output.import_sources)
    _stable_names[output.name_of_builtins_dict_key_in_fglobals] = BUILTINS
    for name in output.installed_globals:
        if isinstance(module := output.global_scope[name], ModuleType):
            _stable_names[name] = f"__import_{module.__name__.replace('.', '_dot_')}"
            imports[_stable_names[name]] = module.__name__
    return dict(sorted(imports.items()))


def renamed(text: str) -> str:
    """A global's name, or an expression."""
    return re.sub(r"\b_\w+(/\d+)?", lambda found: _stable_names.get(found[0], found[0]), text)


def pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A source keeps its name and its hash once they have been computed."""
        if type(value) is GlobalSource:
            return GlobalSource, (renamed(value.global_name),)
        if isinstance(value, Source):
            return type(value), tuple(getattr(value, f.name) for f in fields(value) if f.init)
        return NotImplemented


_compiled: Callable[[str], CodeType] = cache(partial(compile, filename="<guard>", mode="eval"))


def _of_function(function: Any) -> str:
    marks = sorted(name for name in vars(function) if "dynamo" in name)
    tables = trace_rules._allowed_callable_ids, trace_rules._disallowed_callable_ids
    return f"{outline(function)} {captured(function)} {marks} {[id(function) in t for t in tables]}"


def _of_base(kind: type) -> str:
    """With its methods, which Dynamo takes to stay as they are."""
    members = {} if kind.__flags__ & _IMMUTABLE_TYPE else vars(kind)
    return opaque(repr([outline(kind), *sorted(filter(None, map(_of_member, members.items())))]))


def _of_member(pair: tuple[str, Any]) -> str:
    name, member = pair
    inner = (
        getattr(member, "__func__", None) if type(member) in (staticmethod, classmethod) else member
    )
    inner = inner.fget if type(inner) is property else inner
    if type(inner) is FunctionType:
        return f"{name} {_of_function(inner)}"
    return "" if name.startswith("_") or isinstance(inner, _NATIVE) else f"{name} {outline(inner)}"


def _fields(value: Any) -> Mapping[str, Any]:
    return {} if isinstance(value, type | torch.Tensor) else getattr(value, "__dict__", {})


def _members(value: Any, shown: Sequence[str] = ()) -> str:
    """Dynamo often has no guard for a key or an attribute that it has found to be absent."""
    if isinstance(value, dict):
        is_the_processes = value is sys.modules or value is vars(os.environ).get("_data")
        return "" if is_the_processes else outline(tuple(value))
    own = _fields(value)
    names = [name for name in own if not name.startswith("__") and "dynamo" not in name]
    for table in ("_parameters", "_buffers", "_modules") if _is_layer(value) else ():
        names += own[table]
    return f"{sorted(names)} {[outline(own.get(name)) for name in shown]}"


def _of_instance(value: Any, numbers: dict[object, int]) -> str:
    if type(value) in _PLAIN or type(value) is tuple or (callable(value) and not _is_layer(value)):
        return ""
    fields = vars(value).items() if _is_layer(value) else ()
    hooks = [(name, len(found)) for name, found in fields if name.endswith("_hooks") and found]
    return f"{numbers.setdefault(id(value), len(numbers))} {hooks}"


def _is_layer(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


def _of_tensor(tensor: torch.Tensor, numbers: dict[object, int]) -> str:
    """Its sizes and strides are among the layouts."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(type(tensor))
    storage = numbers.setdefault(("storage", tensor.untyped_storage()._cdata), len(numbers))
    marks = {name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo")}
    if marks.get(_STATIC_INPUT) == "unguarded":  # as Dynamo marks each weight that it traces
        del marks[_STATIC_INPUT]
    marks.pop(WEAKLY_DYNAMIC, None)
    basics = tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, tensor.dim()
    memory = storage, tensor.storage_offset(), numbers.setdefault(id(tensor), len(numbers))
    return f"{basics} {torch._C._dispatch_keys(tensor)} {memory} {outline(marks, 2)}"
