"""Notes what Dynamo reads with no guard while it is recorded. What cannot be compared is traced."""

import inspect
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, EnumMeta
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.variables import (
    GetAttrVariable,
    SuperVariable,
    UserDefinedClassVariable,
    builtin,
)
from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.ownership import is_foreign, wrapped_by
from sgl_prebuilt.compilers.inductor.state import state
from sgl_prebuilt.compilers.inductor.traces.descriptions import PLAIN

_GETTING_A_VARIABLE = type(os.environ).__getitem__.__code__
_LISTING_VARIABLES = type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__
_FORMATTERS = str, repr, ascii, format, str.format, operator.mod
_CODE = (
    type,
    FunctionType,
    MethodType,
    BuiltinFunctionType,
    MethodWrapperType,
    WrapperDescriptorType,
)
#: If Dynamo has no source for one of these, the trace has made it.
_MADE = type(None), bool, int, float, str, tuple, list, dict, torch.Size, torch.Tensor


def _is_recording() -> bool:
    return broker.recording


def _enter_function(original: Callable[..., None], frame: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo has no guard for a variable that is unset, or that is read with `os.getenv`."""
    original(frame, *args, **kwargs)
    if tracing := state.tracing:
        tracing.codes.append(frame.f_code)
        if frame.f_code is _GETTING_A_VARIABLE:
            if (name := frame.symbolic_locals["key"]).is_python_constant():
                tracing.variables.add(str(name.as_python_constant()))
            else:
                tracing.obstacle = "it reads a variable whose name is not known"
        elif frame.f_code in _LISTING_VARIABLES:
            tracing.obstacle = "it lists the environment variables"


def _run_as_constant(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if state.tracing:
        state.tracing.obstacle = "it assumes that a function's result is constant"
    return original(*args, **kwargs)


def _bind_arguments(original: Callable[..., Any], variable: Any, *args: Any, **kw: Any) -> Any:
    """Dynamo guards a function's closure and defaults only if it knows where it has it from."""
    if state.tracing and not variable.get_source() and is_foreign(variable.fn):
        held = (each for each in wrapped_by(variable.fn) if each is not None)
        if not all(isinstance(each, type | FunctionType | ModuleType) for each in held):
            state.tracing.obstacle = f"what {variable.fn.__qualname__} holds cannot be compared"
    return original(variable, *args, **kw)


def _call(original: Callable[..., Any], frame: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    is_a_builtin = type(fn.realize()).__module__ == builtin.__name__  # its classes vary by release
    is_known = is_a_builtin or isinstance(fn, UserDefinedClassVariable)
    called = fn.as_python_constant() if is_known and fn.is_python_constant() else None
    if state.tracing and type(called) is EnumMeta and not _is_a_member(called, args):
        state.tracing.obstacle = f"it asks {called.__name__} for a value that it lacks"
    if called is str:  # which newer releases do not pass to `_call_builtin`
        _note_text(args, kwargs)
    try:
        return original(frame, fn, args, kwargs)
    finally:
        if (called is hasattr or called is getattr) and args[1:] and args[1].is_python_constant():
            _note_lookup(args[0], args[1].as_python_constant())


def _is_a_member(kind: Any, args: Any) -> bool:
    """For any other value Dynamo runs `_missing_`, and does not trace it."""
    known = [*kind, *(member.value for member in kind)]
    return len(args) == 1 and args[0].is_python_constant() and args[0].as_python_constant() in known


def _load_attribute(original: Callable[..., None], frame: Any, *args: Any) -> None:
    owner = frame.stack[-1]
    try:
        original(frame, *args)
    except ObservedAttributeError:
        _note_lookup(owner, frame.current_instruction.argval)
        raise
    name = frame.current_instruction.argval
    if state.tracing and not owner.source and _is_live_state(owner, name, frame.stack[-1]):
        state.tracing.obstacle = f"it reads {name} of an object that cannot be compared"


def _is_live_state(owner: Any, name: str, member: Any) -> bool:
    """Of a class, a module or a member of an enum, or what an instance has from its class."""
    if member.source or name.startswith("__"):
        return False
    if not issubclass(kind := _type_of(owner), type | ModuleType | Enum | super):
        shared = type(inspect.getattr_static(kind, name, None))
        return is_foreign(kind) and shared not in PLAIN and not hasattr(shared, "__get__")
    if owner.is_python_constant() and not is_foreign(owner.as_python_constant()):
        return False
    if kind is super and isinstance(member, GetAttrVariable):  # a method, which is looked up later
        return False
    is_of_every_member = issubclass(kind, Enum) and name in ("name", "value")
    return not is_of_every_member and not issubclass(_type_of(member), _CODE)


def _call_builtin(original: Callable[..., Any], fn: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    result = original(fn, tx, args, kwargs)
    if fn.fn in _FORMATTERS and _type_of(result) in (str, object):
        _note_text(args, kwargs)
    return result


def _note_text(args: Any, kwargs: Any) -> None:
    """To make a text of an object, Dynamo runs code that may read any of its fields."""
    if state.tracing and not all(map(_is_plain, [*args, *kwargs.values()])):
        state.tracing.obstacle = "it makes a text of an object"


def _is_plain(variable: Any) -> bool:
    if (kind := _type_of(variable)) in (tuple, list):
        return all(map(_is_plain, getattr(variable, "items", ())))
    return kind in PLAIN or issubclass(kind, type | Enum)


def _type_of(variable: Any) -> type:
    """`object` where Dynamo would compute the whole value to tell, which adds guards."""
    if isinstance(variable, SuperVariable):
        return super
    kind = type(variable := variable.realize())
    if kind is not GetAttrVariable and kind.python_type is not VariableTracker.python_type:
        with suppress(NotImplementedError):
            return variable.python_type()  # type: ignore[no-any-return]
    return type(vars(variable).get("value", object()))


def _note_lookup(owner: Any, name: str) -> None:
    if not state.tracing:
        return
    if owner.source:
        state.tracing.lookups.add((owner.source, name))
        return
    kind = _type_of(owner)
    is_made = kind in _MADE or (kind.__module__ == "builtins" and issubclass(kind, Iterator))
    if not is_made and not isinstance(owner.mutation_type, AttributeMutationNew):
        state.tracing.obstacle = f"it asks an object that cannot be compared for {name}"


_TRANSLATOR = "torch._dynamo.symbolic_convert", "InstructionTranslatorBase"
_FUNCTIONS = "torch._dynamo.variables.functions"
PATCHES = [
    Patch(module, f"{owner}.{name}".lstrip("."), around(wrapper), parameters, when=_is_recording)
    for module, owner, name, wrapper, parameters in (
        (*_TRANSLATOR, "__init__", _enter_function, ["symbolic_locals"]),
        (*_TRANSLATOR, "call_function", _call, ["fn", "args"]),
        (*_TRANSLATOR, "_load_attr", _load_attribute, ()),
        (builtin.__name__, "BuiltinVariable", "call_function", _call_builtin, ["args"]),
        (_FUNCTIONS, "", "invoke_and_store_as_constant", _run_as_constant, ()),
        (_FUNCTIONS, "UserFunctionVariable", "bind_args", _bind_arguments, ()),
    )
]
