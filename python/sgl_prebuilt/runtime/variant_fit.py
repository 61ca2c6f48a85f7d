"""Which of a kernel's declared variants suit the arguments of a launch, and which suits best."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from sgl_prebuilt.pack.manifest import TENSOR_MAP, Entry, Param
from sgl_prebuilt.runtime.nested import is_descriptor, is_tuple
from sgl_prebuilt.runtime.tensor_map import TensorMapFields
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

LAUNCH_OPTIONS = ("num_warps", "num_stages")

_LARGEST = {name: torch.finfo(t).max for t, name in TYPE_NAMES.items() if t.is_floating_point}


def misfit(entry: Entry, given: Mapping[str, Any]) -> str | None:
    """Why the variant cannot take these arguments, if it cannot. `given` has tuples' items too."""
    for name, shape in entry.tuples.items():
        length = shape if isinstance(shape, int) else len(shape)
        if not is_tuple(given.get(name)) or len(given[name]) != length:
            return f"{name} is {_show(given.get(name))}, not a tuple of {length}"
        if not isinstance(shape, int) and list(getattr(given[name], "_fields", shape)) != shape:
            return f"{name} does not have the fields {', '.join(shape)}"
    for name, value in _settings(entry).items():
        if name in given and not _equal(given[name], value):
            return f"{name} is {_show(given[name])}, not {value!r}"
    for param in entry.visible_params:
        if ":" in param.name:  # a part of a descriptor
            continue
        if param.name not in given:
            return f"{param.name} is missing"
        value = given[param.name]
        if descriptor := entry.descriptors.get(param.name):
            wanted = None if _descriptor_type(value) == descriptor["type"] else descriptor["type"]
        else:
            wanted = _wanted(param, value)
        if wanted:
            return f"{param.name} is {_show(value)}, not {wanted}"
    return None


def best(fitting: Mapping[str, Entry], given: Mapping[str, Any]) -> str:
    """The most specialised variant. Raises TypeError if only a guess could decide."""
    ranks = {name: _rank(entry, given) for name, entry in fitting.items()}
    first, *others = (name for name in sorted(fitting) if ranks[name] == max(ranks.values()))
    for other in others:
        for name, value in fitting[first].constants.items():
            if name not in given and fitting[other].constants.get(name, value) != value:
                raise TypeError(f"the variants {first} and {other} both fit; pass {name} to choose")
    return first


def _settings(entry: Entry) -> dict[str, Any]:
    warps, stages = entry.threads // 32, entry.options.get("stages")
    return {"num_warps": warps, "num_stages": stages, **entry.constants}


def _equal(value: Any, constant: Any) -> bool:
    if isinstance(value, torch.dtype):
        value = TYPE_NAMES.get(value, value)
    if isinstance(value, torch.Tensor):
        return False
    # The manifest has the text of what is no plain value, such as a Triton dtype or a tuple.
    return bool(str(value) == constant if isinstance(constant, str) else value == constant)


def _wanted(param: Param, value: Any) -> str | None:
    if param.type == TENSOR_MAP:
        return None if isinstance(value, TensorMapFields) else "a sgl_prebuilt.tensor_map(...)"
    if param.type.startswith("*"):
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return "a dense tensor"
        if param.type not in ("*void", f"*{TYPE_NAMES.get(value.dtype)}"):
            return f"of {param.type[1:]}"
        return f"aligned to {param.divisor} bytes" if value.data_ptr() % param.divisor else None
    if param.type.startswith(("fp", "bf")):
        if not isinstance(value, numbers.Real):
            return "a number"
        too_large = _LARGEST[param.type] < abs(float(value)) < math.inf
        return f"within {param.type}" if too_large else None
    if not isinstance(value, numbers.Integral):
        return "an integer"
    lowest = -(2 ** (param.bits - 1)) if param.type.startswith("i") else 0
    if not 0 <= int(value) - lowest < 2**param.bits:
        return f"within {param.type}"
    return f"a multiple of {param.divisor}" if int(value) % param.divisor else None


def _descriptor_type(value: Any) -> str | None:
    if not is_descriptor(value):
        return None
    layout = f",{value.layout!r}" if hasattr(value, "layout") else ""
    return f"tensordesc<{TYPE_NAMES.get(value.base.dtype)}{list(value.block_shape)}{layout}>"


def _rank(entry: Entry, given: Mapping[str, Any]) -> tuple[int, ...]:
    params = entry.visible_params
    return (
        sum(name in given for name in entry.constants),
        math.prod(param.divisor for param in params),
        sum(param.type != "*void" for param in params),
        -sum(param.bits for param in params),
    )


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {TYPE_NAMES.get(value.dtype, value.dtype)}"
    if is_tuple(value):
        return f"a tuple of {len(value)}"
    return _descriptor_type(value) or repr(value)
