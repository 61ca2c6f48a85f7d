"""The pack format (docs/pack-format.md): its records, and how they are written as JSON."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from sgl_prebuilt.errors import PackError

FORMAT = 2
#: The first release that reads it, which the wheels of other projects therefore require.
FIRST_READER = "0.2.0"
MANIFEST_FILE = "manifest.json"

#: Kernel, variant and target names become file names.
NAME = re.compile(r"[A-Za-z0-9_]+")

Constant = bool | int | float | str | None

#: Types go by Triton's names, in which u1 is a bool.
SCALAR_BITS = {
    "u1": 1,
    **{f"{sign}{bits}": bits for sign in "iu" for bits in (8, 16, 32, 64)},
    "fp32": 32,
    "fp64": 64,
}
POINTEE_TYPES = ("void", *SCALAR_BITS, "fp8e4nv", "fp8e5", "fp16", "bf16")
#: The type of a pointer that the compiler appended and the kernel never uses.
HIDDEN = "hidden"
#: An option of a recorded variant whose source read `tl.target_info` while it was compiled.
ASKS_TARGET = "asks_target"


class Param(NamedTuple):
    name: str
    #: A key of SCALAR_BITS, "*" and one of POINTEE_TYPES, or HIDDEN.
    type: str
    #: The compiler was promised that the value (for a pointer, the address) is a multiple of this.
    divisor: int
    offset: int

    @property
    def bits(self) -> int:
        return SCALAR_BITS.get(self.type, 64)

    @property
    def size(self) -> int:
        return max(self.bits // 8, 1)


@dataclass(frozen=True)
class Entry:
    """One variant, compiled for one target."""

    cubin: str
    sha256: str
    symbol: str
    params: tuple[Param, ...]
    constants: dict[str, Constant]
    options: dict[str, Constant]
    threads: int
    static_shared: int
    dynamic_shared: int
    registers: int
    stack: int
    pdl: bool

    @property
    def shared(self) -> int:
        return self.static_shared + self.dynamic_shared

    @property
    def visible_params(self) -> list[Param]:
        """Those that a caller passes."""
        return [param for param in self.params if param.type != HIDDEN]


class Choice(NamedTuple):
    """The config that an autotuner chose for some arguments, as a recording has it."""

    key: str
    config: str
    #: The capability of the GPU that it was timed on.
    gpu: int
    #: The variant that the choice led to.
    variant: str


@dataclass(frozen=True)
class Unit:
    """Every variant of one kernel for one target."""

    language: str
    variants: dict[str, Entry]
    #: Why each variant that other targets have is absent from this one.
    excluded: dict[str, str]
    #: A Triton kernel's arguments in order, constexprs among them, and their defaults.
    arguments: list[str] = field(default_factory=list)
    defaults: dict[str, Constant] = field(default_factory=dict)
    #: A recorded kernel's, the preferred first.
    choices: list[Choice] = field(default_factory=list)

    def excluding(self, reasons: dict[str, str]) -> "Unit":
        return replace(
            self,
            variants={name: entry for name, entry in self.variants.items() if name not in reasons},
            excluded={**self.excluded, **reasons},
            choices=[choice for choice in self.choices if choice.variant not in reasons],
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Unit":
        variants = {
            name: Entry(**{**entry, "params": tuple(map(Param._make, entry["params"]))})
            for name, entry in fields["variants"].items()
        }
        return cls(
            fields["language"],
            variants,
            dict(fields["excluded"]),
            # Format 1 has none of these.
            list(fields.get("arguments", [])),
            dict(fields.get("defaults", {})),
            list(map(Choice._make, fields.get("choices", []))),
        )


@dataclass(frozen=True)
class Manifest:
    name: str
    version: str
    flavour: str
    compilers: dict[str, str]
    targets: list[str]
    #: The digest of each unit file, by kernel and then by target.
    kernels: dict[str, dict[str, str]]
    #: The limits compiled into the launcher that ships beside the pack, if one does.
    launcher: dict[str, int]
    format: int = FORMAT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Manifest":
        if fields["format"] not in range(1, FORMAT + 1):
            raise PackError(
                f"it has pack format {fields['format']!r}, and this release reads up to "
                f"{FORMAT}: upgrade sgl-prebuilt"
            )
        manifest = cls(**fields)
        if not re.fullmatch(r"cu\d{3,}", manifest.flavour):
            raise ValueError(f"{manifest.flavour!r} is not a flavour")
        for text in (manifest.name, manifest.version, *manifest.compilers.values()):
            if not isinstance(text, str):
                raise TypeError(f"{text!r} is not a string")
        for kernel, units in manifest.kernels.items():
            for name in (kernel, *units.keys()):
                if not NAME.fullmatch(name):
                    raise ValueError(f"{name!r} is not a name")
        if not all(NAME.fullmatch(target) for target in manifest.targets):
            raise ValueError(f"{manifest.targets!r} are not targets")
        return manifest


def unit_file(kernel: str, target: str) -> str:
    return f"{target}/{kernel}.json"


def to_json(record: Manifest | Unit) -> bytes:
    return json.dumps(asdict(record), sort_keys=True).encode() + b"\n"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
