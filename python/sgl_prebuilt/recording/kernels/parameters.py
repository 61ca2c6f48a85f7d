"""A variant's flat list of arguments, as Triton passes it on to the code. It imports Triton."""

import re
from typing import Any

from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

#: (name, type, divisor)
Param = tuple[str, str, int]


class Unsupported(Exception):
    """Names a feature that the launcher does not provide."""


def expand(params: list[Param], metadata: Any) -> tuple[list[Param], dict[str, Any]]:
    """The compiled kernel's parameters, several for each descriptor, and its descriptors."""
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    expanded: list[Param] = []
    descriptors: dict[str, Any] = {}
    for name, type_, divisor in params:
        if not (match := re.match(r"tensordesc<(\w+)\[([^]]*)\]", type_)):
            expanded.append((name, type_, divisor))
            continue
        rank, tma = match[2].count(",") + 1, next(maps, None)
        descriptors[name] = {"type": type_}
        if tma is None:
            flags = 2 if hasattr(TensorDescriptor, "round_f32_to_tf32") else 1
            expanded.append((name, f"*{match[1]}", 16))
            parts = [("size", "i64", 2 * rank), ("flag", "u1", flags)]
        elif tma["fp4_padded"]:
            raise Unsupported("a tensor descriptor of padded FP4")
        else:
            data_type = driver.TMA_DTYPE_DEVICE_TO_HOST[tma["elem_type"]]
            descriptors[name]["map"] = (
                data_type,
                tma["elem_size"],
                tma["block_size"],
                tma["swizzle"],
            )
            expanded.append((name, "tensormap", 16))
            parts = []
        for part, kind, count in (*parts, ("shape", "i32", rank), ("stride", "i64", rank)):
            expanded += [(f"{name}:{part}{index}", kind, 1) for index in range(count)]
    return expanded, descriptors
