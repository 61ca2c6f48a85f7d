"""What both compilers hand back, and how it becomes a manifest entry."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgl_prebuilt.build.declarations import Variant
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.cubin import Cubin, CubinKernel, lay_out, parse_cubin
from sgl_prebuilt.pack.manifest import SCRATCH, TENSOR_MAP, Constant, Entry, digest


@dataclass(frozen=True)
class Compiled:
    entries: dict[str, Entry]
    #: Cubins by their path in the pack.
    files: dict[str, bytes]
    #: The files that the compiler read, apart from its own.
    inputs: list[Path]
    #: Why each of a recorded kernel's variants that did not fit the target was left out.
    misfits: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    defaults: dict[str, Constant] = field(default_factory=dict)
    heuristics: list[list[str]] = field(default_factory=list)


def read_cubin(path: Path) -> tuple[bytes, Cubin]:
    data = path.read_bytes()
    try:
        return data, parse_cubin(data)
    except ValueError as error:
        raise BuildError(
            f"the compiler wrote no usable cubin: {error}. Is the disk full?"
        ) from None


def make_entry(
    variant: Variant,
    file: str,
    cubin: bytes,
    symbol: str,
    function: CubinKernel,
    *,
    options: Mapping[str, Constant],
    dynamic_shared: int,
    params: Sequence[tuple[str, str, int]],
    requires: Collection[str] = (),
    **others: Any,
) -> Entry:
    """`params` has the (name, type, divisor) of each of the compiled kernel's parameters. `others`
    are further fields of the entry."""
    laid_out = lay_out(params, function)
    types = {param.type for param in laid_out}
    cluster = (*variant.cluster, 1, 1)[:3]
    features = {
        "cluster": math.prod(cluster) > 1,
        "cooperative": variant.cooperative,
        "half_scalar": bool(types & {"fp16", "bf16"}),
        SCRATCH: SCRATCH in types,
        TENSOR_MAP: TENSOR_MAP in types,
    }
    return Entry(
        cubin=file,
        sha256=digest(cubin),
        symbol=symbol,
        params=tuple(laid_out),
        constants=dict(variant.constants),
        options=dict(options),
        threads=variant.threads,
        static_shared=function.static_shared,
        dynamic_shared=dynamic_shared,
        registers=function.registers,
        stack=function.stack,
        pdl=variant.pdl,
        requires=tuple(sorted({*requires, *(name for name, used in features.items() if used)})),
        cluster=cluster,
        **others,
    )
