"""Tensor contracts: dtypes and shapes, with named sizes that bind across an op's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sgl_prebuilt._launcher import MAX_DIMS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)
INT64 = (torch.int64,)


class Spec(NamedTuple):
    """What one tensor argument must be."""

    #: The dtypes allowed, or the name of an earlier argument whose dtype it shares.
    dtype: tuple[torch.dtype, ...] | str
    #: Named sizes, such as "tokens heads". A leading "..." stands for any dimensions, the same in
    #: every argument; a leading "*" for any dimensions at all.
    shape: str
    written: bool = False
    #: If not, its last dimension must be contiguous.
    strided: bool = False


class Contract:
    def __init__(self, arguments: Sequence[str], specs: Mapping[str, Spec]) -> None:
        self._specs = specs
        self._rules = []
        first_use: dict[str, tuple[int, int | slice]] = {}
        for name, spec in specs.items():
            position = arguments.index(name)
            sizes = spec.shape.split()
            leading = sizes.pop(0) if sizes and sizes[0] in ("...", "*") else None
            axes: list[tuple[str, int | slice]] = [(s, i - len(sizes)) for i, s in enumerate(sizes)]
            if leading == "...":
                axes.append((leading, slice(-len(sizes) or None)))
            # Each size is compared with its first use; working that out here keeps a check cheap.
            links = []
            for size, axis in axes:
                if first_use.setdefault(size, (position, axis)) != (position, axis):
                    links.append((axis, *first_use[size]))
            like = arguments.index(spec.dtype) if isinstance(spec.dtype, str) else None
            ranks = range(len(sizes), MAX_DIMS + 1 if leading else len(sizes) + 1)
            self._rules.append((name, position, like, ranks, links, *spec))
        self._arguments = arguments

    def check(self, given: Sequence[Any]) -> None:
        """`given` has a Layout for each tensor. Raises TypeError or ValueError."""
        for name, position, like, ranks, links, dtypes, _, written, strided in self._rules:
            if given[position] is None:
                continue
            _, dtype, shape, strides, _, _ = given[position]
            if dtype not in dtypes if like is None else dtype is not given[like][1]:
                expected = (
                    " or ".join(map(str, dtypes))
                    if like is None
                    else f"{given[like][1]} like {dtypes}"
                )
                raise TypeError(f"{name} must be {expected}, got {dtype}")
            if len(shape) not in ranks:
                raise ValueError(f"{self._wanted(name)}, got {list(shape)}")
            for axis, other, other_axis in links:
                if given[other] is not None and shape[axis] != given[other][2][other_axis]:
                    raise ValueError(
                        f"{self._wanted(name)}, got {list(shape)}, while "
                        f"{self._arguments[other]} is {self._pattern(self._arguments[other])} = "
                        f"{list(given[other][2])}"
                    )
            if shape and strides[-1] != 1 and shape[-1] > 1 and 0 not in shape and not strided:
                raise ValueError(
                    f"the last dimension of {name} must be contiguous, got stride {strides[-1]}"
                )
            if written and 0 in strides and 0 not in shape:
                for size, stride in zip(shape, strides, strict=True):
                    if stride == 0 and size > 1:
                        raise ValueError(
                            f"{name} is written, so it must not be expanded; got strides {strides}"
                        )

    def _wanted(self, name: str) -> str:
        any_rank = self._specs[name].shape.startswith(("...", "*"))
        limit = f" with at most {MAX_DIMS} dimensions" if any_rank else ""
        return f"{name} must have shape {self._pattern(name)}{limit}"

    def _pattern(self, name: str) -> str:
        return f"[{', '.join(self._specs[name].shape.replace('*', '...').split())}]"
