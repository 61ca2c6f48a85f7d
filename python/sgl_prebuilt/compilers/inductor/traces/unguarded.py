"""Notes what Dynamo reads with no guard while it is recorded. What cannot be compared is traced."""

import os
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.variables import builtin
from torch._dynamo.variables.base import AttributeMutationNew

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.ownership import is_foreign, wrapped_by
from sgl_prebuilt.compilers.inductor.state import state

_GETTING_A_VARIABLE = type(os.environ).__getitem__.__code__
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
    called = fn.as_python_constant() if is_a_builtin and fn.is_python_constant() else None
    try:
        return original(frame, fn, args, kwargs)
    finally:
        if (called is hasattr or called is getattr) and args[1:] and args[1].is_python_constant():
            _note_lookup(args[0], args[1].as_python_constant())


def _load_attribute(original: Callable[..., None], frame: Any, *args: Any) -> None:
    owner = frame.stack[-1]
    try:
        original(frame, *args)
    except ObservedAttributeError:
        _note_lookup(owner, frame.current_instruction.argval)
        raise


def _note_lookup(owner: Any, name: str) -> None:
    if not state.tracing:
        return
    if owner.source:
        state.tracing.lookups.add((owner.source, name))
        return
    with suppress(NotImplementedError):
        if isinstance(owner.mutation_type, AttributeMutationNew) or owner.python_type() in _MADE:
            return
    state.tracing.obstacle = f"it asks an object that cannot be compared for {name}"


_TRANSLATOR = "torch._dynamo.symbolic_convert", "InstructionTranslatorBase"
_FUNCTIONS = "torch._dynamo.variables.functions"
PATCHES = [
    Patch(module, f"{owner}.{name}".lstrip("."), around(wrapper), parameters, when=_is_recording)
    for module, owner, name, wrapper, parameters in (
        (*_TRANSLATOR, "__init__", _enter_function, ["symbolic_locals"]),
        (*_TRANSLATOR, "call_function", _call, ["fn", "args"]),
        (*_TRANSLATOR, "_load_attr", _load_attribute, ()),
        (_FUNCTIONS, "", "invoke_and_store_as_constant", _run_as_constant, ()),
        (_FUNCTIONS, "UserFunctionVariable", "bind_args", _bind_arguments, ()),
    )
]
