"""Variant lists: the `*_variants.py` files that stand beside kernel sources."""

import re
import runpy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.audit import holes
from sgl_prebuilt.pack.manifest import NAME, POINTEE_TYPES, SCALAR_SIZES, Constant
from sgl_prebuilt.pack.targets import Target

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PARAM = re.compile(
    rf"(?P<name>{_IDENTIFIER.pattern}): *"
    rf"(?:\*(?P<const>const )?(?P<pointee>{'|'.join(POINTEE_TYPES)})"
    rf"|(?P<scalar>{'|'.join(SCALAR_SIZES)}))"
    r"(?: *% *(?P<divisor>2|4|8|16))?"
)


class DeclaredParam(NamedTuple):
    name: str
    type: str
    const: bool
    divisor: int


@dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel."""

    name: str
    #: Run-time parameters in order: "out: *bf16 % 16, input: *const bf16, rows: i64". `% n`
    #: promises a multiple of n, which the launcher checks.
    signature: str
    #: Template arguments in order (a string names an element type), or Triton's constexprs.
    constants: Mapping[str, Constant] = field(default_factory=dict)
    threads: int = 128
    #: CUDA only; Triton works it out.
    dynamic_shared: int = 0
    #: Triton only.
    stages: int = 3
    #: The kernel waits for its predecessor before it touches memory, so it may launch early.
    pdl: bool = False

    def params(self) -> list[DeclaredParam]:
        params = []
        for text in filter(None, map(str.strip, self.signature.split(","))):
            match = _PARAM.fullmatch(text)
            if not match:
                raise ValueError(
                    f"cannot read the parameter {text!r}: write 'name: TYPE' or 'name: TYPE % 16', "
                    f"where TYPE is one of {', '.join(SCALAR_SIZES)}, or '*' or '*const ' and one "
                    f"of {', '.join(POINTEE_TYPES)}"
                )
            type_ = match["scalar"] or f"*{match['pointee']}"
            divisor = int(match["divisor"] or 1)
            params.append(DeclaredParam(match["name"], type_, bool(match["const"]), divisor))
        return params


@dataclass(frozen=True)
class Excluded:
    """Stands in for a variant on a target that cannot have it."""

    name: str
    reason: str


@dataclass(frozen=True)
class Kernel:
    language: ClassVar[str]
    #: The name of the function in `source`, and of the kernel in the pack.
    name: str
    #: Relative to the variant list.
    source: str
    variants: Callable[[Target], Iterable[Variant | Excluded]] = field(repr=False)
    #: Whether the compiler may contract a multiply and an add. Defaults differ, so say it.
    fuse_multiply_add: bool = field(kw_only=True)


@dataclass(frozen=True)
class CudaKernel(Kernel):
    language = "cuda"
    namespace: str = "sglang"


@dataclass(frozen=True)
class TritonKernel(Kernel):
    language = "triton"


@dataclass(frozen=True)
class Job:
    """One kernel for one target: what is compiled, and cached, as a whole."""

    kernel: Kernel
    source: Path
    target: Target
    variants: list[Variant]
    excluded: dict[str, str]

    def __str__(self) -> str:
        return f"{self.kernel.name} for {self.target.name}"


def collect_jobs(folders: Sequence[Path], targets: Sequence[Target]) -> list[Job]:
    """Reads every variant list in the folders, and refuses a wrong one before any compiling."""
    jobs: list[Job] = []
    origins: dict[str, Path] = {}
    for path in sorted(path for folder in folders for path in folder.glob("*_variants.py")):
        for kernel in _read_kernels(path):
            try:
                if kernel.name in origins:
                    raise ValueError(f"{origins[kernel.name]} declares the same name")
                origins[kernel.name] = path
                jobs += _kernel_jobs(kernel, path.parent, targets)
            except ValueError as error:
                raise BuildError(f"{path}: kernel {kernel.name!r}: {error}") from None
    if not jobs:
        raise BuildError(f"no *_variants.py declares a kernel in {', '.join(map(str, folders))}")
    return jobs


def _read_kernels(path: Path) -> list[Kernel]:
    kernels = runpy.run_path(str(path)).get("KERNELS")
    if not isinstance(kernels, list) or not all(isinstance(k, Kernel) for k in kernels):
        raise BuildError(f"{path}: set KERNELS to a list of CudaKernel or TritonKernel")
    return kernels


def _kernel_jobs(kernel: Kernel, folder: Path, targets: Sequence[Target]) -> list[Job]:
    _require_name(kernel.name, _IDENTIFIER)
    if isinstance(kernel, CudaKernel):
        _require_name(kernel.namespace, _IDENTIFIER)
    source = (folder / kernel.source).resolve()
    if not re.fullmatch(r"[\w.+ -]+", source.name) or not source.is_file():
        raise ValueError(f"its source {source} is missing, or has quotes or the like in its name")

    jobs, names = [], {}
    for target in targets:
        declared = list(kernel.variants(target))
        for name, count in Counter(item.name for item in declared).items():
            _require_name(name, NAME)
            if count > 1:
                raise ValueError(f"the variant {name!r} is declared {count} times")
        variants = [item for item in declared if isinstance(item, Variant)]
        excluded = {item.name: item.reason for item in declared if isinstance(item, Excluded)}
        for variant in variants:
            _check_variant(variant, target)
        if not all(reason.strip() for reason in excluded.values()):
            raise ValueError(f"an exclusion for {target.name} gives no reason")
        names[target.name] = {item.name for item in declared}
        jobs.append(Job(kernel, source, target, variants, excluded))
    if missing := holes(kernel.name, names):
        raise ValueError("; ".join(missing))
    return jobs


def _check_variant(variant: Variant, target: Target) -> None:
    variant.params()
    if variant.threads not in range(32, 1025, 32):
        raise ValueError(f"{variant.name}: threads must be a multiple of 32, at most 1024")
    if variant.pdl and not target.has_pdl:
        raise ValueError(f"{variant.name}: {target.name} has no PDL; write pdl=target.has_pdl")


def _require_name(name: str, pattern: re.Pattern[str]) -> None:
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r} is not a usable name: keep to letters, digits and '_'")
