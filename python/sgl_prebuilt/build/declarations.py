"""The vocabulary of variant lists: the `*_variants.py` files that stand beside kernel sources."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from sgl_prebuilt.pack.manifest import (
    POINTEE_TYPES,
    SCALAR_BITS,
    TENSOR_MAP,
    Constant,
    TunedChoice,
    split_signature,
)
from sgl_prebuilt.pack.targets import Target

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PARAM = re.compile(
    r"(?P<name>[^\W\d]\w*(?:\.\d+)*) *: *"
    rf"(?:\*(?P<const>const )?(?P<pointee>{'|'.join(POINTEE_TYPES)})"
    rf"|(?P<scalar>{'|'.join(SCALAR_BITS)}|{TENSOR_MAP})"
    r"|tensordesc<(?P<element>\w+)\[(?P<block>[\d, ]+)\](?P<layout>,[\w()\[\]=, ]+)?>)"
    r"(?: *% *(?P<divisor>2|4|8|16))?"
)


class DeclaredParam(NamedTuple):
    name: str
    type: str
    const: bool
    divisor: int


class Expression(str):
    """A constexpr that is no plain value, as Python in its file: Expression("tl.float16")."""

    def __repr__(self) -> str:
        return f"Expression({str(self)!r})"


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
    #: Triton only: its other compile options, such as maxnreg.
    options: Mapping[str, Constant] = field(default_factory=dict)
    #: Triton only: LLVM bitcode files to link, by name, relative to the variant list.
    extern_libs: Mapping[str, str] = field(default_factory=dict)
    #: The blocks of a cluster along x, y and z. Triton's `num_ctas` is the first, and the only one.
    cluster: Sequence[int] = (1,)
    #: All blocks are resident at once, so that they may wait for each other.
    cooperative: bool = False
    #: Triton only: the fields of each argument that is a named tuple. Items are named like "a.0".
    tuples: Mapping[str, int | Sequence[str]] = field(default_factory=dict)

    def tuple_shapes(self) -> dict[str, int | list[str]]:
        """The length or the fields of each tuple among the arguments, outer ones first."""
        lengths: dict[str, int] = {}
        for name in (*(param.name for param in self.params()), *self.constants, *self.tuples):
            while "." in name:
                name, _, index = name.rpartition(".")
                lengths[name] = max(lengths.get(name, 0), int(index) + 1)
        stated = {n: s if isinstance(s, int) else list(s) for n, s in self.tuples.items()}
        return dict(sorted({**lengths, **stated}.items()))

    def params(self) -> list[DeclaredParam]:
        params = []
        for text in split_signature(self.signature):
            match = _PARAM.fullmatch(text)
            if not match:
                raise ValueError(
                    f"cannot read the parameter {text!r}: write 'name: TYPE' or 'name: TYPE % 16', "
                    f"where TYPE is one of {', '.join(SCALAR_BITS)}, {TENSOR_MAP}, or '*' or "
                    f"'*const ' and one of {', '.join(POINTEE_TYPES)}"
                )
            type_ = match["scalar"] or f"*{match['pointee']}"
            if match["block"]:  # spelt as Triton does
                block = [int(size) for size in re.findall(r"\d+", match["block"])]
                type_ = f"tensordesc<{match['element']}{block}{match['layout'] or ''}>"
            divisor = 16 if type_ == TENSOR_MAP else int(match["divisor"] or 1)
            params.append(DeclaredParam(match["name"], type_, bool(match["const"]), divisor))
        return params


@dataclass(frozen=True)
class Excluded:
    """Stands in for a variant on a target that cannot have it."""

    name: str
    reason: str


@dataclass(frozen=True)
class KernelDeclaration:
    language: ClassVar[str]
    #: The name of the function in `source`, and of the kernel in the pack.
    name: str
    #: Relative to the variant list.
    source: str
    #: One list for all targets, or a function that gives each target's.
    variants: Sequence[Variant] | Callable[[Target], Iterable[Variant | Excluded]] = field(
        repr=False
    )
    #: Whether the compiler may contract a multiply and an add. Defaults differ, so say it.
    fuse_multiply_add: bool = field(kw_only=True)


@dataclass(frozen=True)
class CudaKernel(KernelDeclaration):
    language = "cuda"
    #: Where the function is: "a", "a::b", or "" for the global namespace.
    namespace: str = "sglang"
    #: Absolute, or relative to the variant list.
    include_dirs: Sequence[str | Path] = ()
    defines: Mapping[str, int | float | str] = field(default_factory=dict)
    #: Added to the builder's own. A `-std` or `-O` here replaces its -std=c++17 or -O3.
    nvcc_flags: Sequence[str] = ()


@dataclass(frozen=True)
class TritonKernel(KernelDeclaration):
    language = "triton"


@dataclass(frozen=True)
class RecordedVariant(Variant):
    #: The capabilities that it has run on, where a failure to compile is therefore no misfit.
    gpus: Sequence[int] = ()
    #: The name that the JIT gave its code, if that is not the function's.
    symbol: str = ""
    #: Triton's environment variables that were set, and change the code.
    environment: Mapping[str, str] = field(default_factory=dict)
    #: The constexprs that it takes at run time.
    varied: Sequence[str] = ()
    #: Nobody asked for it, so if it does not compile it is dropped without a word.
    is_guess: bool = False
    #: See Entry.serves.
    serves: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedKernel(TritonKernel):
    """A kernel from a recording. Nobody chose its variants by target, so a misfit is excluded."""

    function: str = ""
    choices: Sequence[TunedChoice] = ()
