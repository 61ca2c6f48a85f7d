"""What both compilers hand back, and how it becomes a manifest entry."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sgl_prebuilt.build.declarations import Variant
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.cubin import Cubin, CubinKernel, parse_cubin
from sgl_prebuilt.pack.manifest import SCRATCH, TENSOR_MAP, Constant, Entry, Param, digest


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
    appended: Sequence[str] = (),
    scratch: int = 0,
    exact_chip: bool = False,
) -> Entry:
    """`appended` has the types of the parameters that the compiler added to the variant's."""
    declared = [(p.name, p.type, p.divisor) for p in variant.params()]
    params = _lay_out(declared + [("", type_, 1) for type_ in appended], function)
    types = {param.type for param in params}
    cluster = (*variant.cluster, 1, 1)[:3]
    features = {
        "cluster": math.prod(cluster) > 1,
        "cooperative": variant.cooperative,
        "exact_chip": exact_chip,
        "half_scalar": bool(types & {"fp16", "bf16"}),
        SCRATCH: SCRATCH in types,
        TENSOR_MAP: TENSOR_MAP in types,
    }
    return Entry(
        cubin=file,
        sha256=digest(cubin),
        symbol=symbol,
        params=tuple(params),
        constants=dict(variant.constants),
        options=dict(options),
        threads=variant.threads,
        static_shared=function.static_shared,
        dynamic_shared=dynamic_shared,
        registers=function.registers,
        stack=function.stack,
        pdl=variant.pdl,
        requires=tuple(feature for feature, needed in features.items() if needed),
        cluster=cluster,
        scratch=scratch,
    )


def _lay_out(declared: list[tuple[str, str, int]], function: CubinKernel) -> list[Param]:
    """Offsets follow from the declaration, so that the audit compares two independent accounts."""
    params, end = [], 0
    for index, (name, type_, divisor) in enumerate(declared):
        param = Param(name, type_, divisor, end)
        offset = end + -end % param.size
        if type_ == TENSOR_MAP and index < len(function.params):
            offset = function.params[index][0]  # aligned in constant memory, which only ptxas knows
        params.append(param._replace(offset=offset))
        end = offset + param.size
    return params
