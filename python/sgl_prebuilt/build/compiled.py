"""What both compilers hand back, and how it becomes a manifest entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sgl_prebuilt.build.declarations import Variant
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.cubin import Cubin, Function, parse_cubin
from sgl_prebuilt.pack.manifest import HIDDEN, Constant, Entry, Param, digest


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
    function: Function,
    *,
    options: Mapping[str, Constant],
    dynamic_shared: int,
    hidden_params: int = 0,
) -> Entry:
    # Offsets follow from the declaration, so that the audit compares two independent accounts.
    declared = [(p.name, p.type, p.divisor) for p in variant.params()]
    params, end = [], 0
    for name, type_, divisor in declared + [("", HIDDEN, 1)] * hidden_params:
        param = Param(name, type_, divisor, end)
        param = param._replace(offset=end + -end % param.size)
        params.append(param)
        end = param.offset + param.size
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
    )
