"""The pack format (docs/pack-format.md): its records, and how they are written as JSON."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from sgl_prebuilt.errors import PackError

FORMAT = 1
MANIFEST_FILE = "manifest.json"

#: Kernel, variant and target names become file names.
NAME = re.compile(r"[A-Za-z0-9_]+")

Constant = bool | int | float | str

SCALAR_SIZES = {"i32": 4, "i64": 8, "fp32": 4}
POINTEE_TYPES = ("void", "u8", "i32", "i64", "fp8e4nv", "fp16", "bf16", "fp32")
#: The type of a pointer that the compiler appended and the kernel never uses.
HIDDEN = "hidden"


class Param(NamedTuple):
    name: str
    #: A key of SCALAR_SIZES, "*" and one of POINTEE_TYPES, or HIDDEN.
    type: str
    #: The compiler was promised that the value (for a pointer, the address) is a multiple of this.
    divisor: int
    offset: int

    @property
    def size(self) -> int:
        return SCALAR_SIZES.get(self.type, 8)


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


@dataclass(frozen=True)
class Unit:
    """Every variant of one kernel for one target."""

    language: str
    variants: dict[str, Entry]
    #: Why each variant that other targets have is absent from this one.
    excluded: dict[str, str]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Unit":
        variants = {
            name: Entry(**{**entry, "params": tuple(map(Param._make, entry["params"]))})
            for name, entry in fields["variants"].items()
        }
        return cls(fields["language"], variants, dict(fields["excluded"]))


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
        if fields["format"] != FORMAT:
            raise PackError(
                f"it has pack format {fields['format']!r}, and this release reads format {FORMAT}: "
                "upgrade sgl-prebuilt"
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
