"""The pack format (reference/formats.md): its records, and how they are written as JSON."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from sgl_prebuilt.errors import PackError

FORMAT = 4
#: The first release that reads it, which the wheels of other projects therefore require.
FIRST_READER = "0.4.0"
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
    "fp16": 16,
    "bf16": 16,
}
POINTEE_TYPES = ("void", *SCALAR_BITS, "fp8e4nv", "fp8e5")
TENSOR_MAP = "tensormap"
#: Pointers that Triton appends: one that is passed as null, and one to the launch's scratch memory.
HIDDEN, SCRATCH = "hidden", "scratch"

#: The launcher features that a variant may require. One that requires any other is excluded.
FEATURES = frozenset(
    {"cluster", "conditions", "cooperative", "descriptor", "exact_chip", "half_scalar"}
    | {"heuristics", SCRATCH, TENSOR_MAP, "tuple"}
)


class Param(NamedTuple):
    name: str
    #: A key of SCALAR_BITS, "*" and one of POINTEE_TYPES, TENSOR_MAP, HIDDEN or SCRATCH.
    type: str
    #: The compiled code assumes that the value (for a pointer, the address) is a multiple of this.
    divisor: int
    offset: int

    @property
    def bits(self) -> int:
        return 1024 if self.type == TENSOR_MAP else SCALAR_BITS.get(self.type, 64)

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
    #: Some of FEATURES. Formats 1 and 2 have none of the fields from here on.
    requires: tuple[str, ...] = ()
    cluster: tuple[int, ...] = (1, 1, 1)
    #: Bytes of scratch memory for each block.
    scratch: int = 0
    #: For each argument that is a tuple, its length or its fields. Its items are named "a.0".
    tuples: dict[str, int | list[str]] = field(default_factory=dict)
    #: For each tensor descriptor, its Triton "type" and, if it goes as a tensor map, the "map".
    descriptors: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Of a recorded kernel: the launches that it serves, in the form that a recording has.
    serves: dict[str, Any] = field(default_factory=dict)

    @property
    def shared(self) -> int:
        return self.static_shared + self.dynamic_shared

    @property
    def visible_params(self) -> list[Param]:
        """Those that a caller passes."""
        return [param for param in self.params if param.type not in (HIDDEN, SCRATCH)]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        known = known_fields(cls, fields)
        known |= {name: tuple(known[name]) for name in ("requires", "cluster") if name in known}
        known["params"] = tuple(map(Param._make, known["params"]))
        return cls(**known)


class TunedChoice(NamedTuple):
    """The config that an autotuner chose for some arguments, as a recording has it."""

    key: str
    config: str
    #: The capability of the GPU that it was timed on.
    gpu: int
    #: The variant that the choice led to.
    variant: str
    #: Each config's text and its time in milliseconds, if they were timed for this choice.
    timings: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, key: str, config: str, gpu: int, variant: str, timings: Any = ()) -> "TunedChoice":
        """From its fields in JSON."""
        return cls(key, config, gpu, variant, tuple((str(c), float(t)) for c, t in timings))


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
    #: For a recorded kernel, its autotuner's choices, with the preferred one first.
    choices: list[TunedChoice] = field(default_factory=list)
    #: A declared kernel's @triton.heuristics in order: [argument, Python that defines `rule`].
    heuristics: list[list[str]] = field(default_factory=list)

    def excluding(self, reasons: dict[str, str]) -> "Unit":
        return replace(
            self,
            variants={name: entry for name, entry in self.variants.items() if name not in reasons},
            excluded={**self.excluded, **reasons},
            choices=[choice for choice in self.choices if choice.variant not in reasons],
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Unit":
        variants, excluded = {}, dict(fields["excluded"])
        for name, entry in fields["variants"].items():
            if lacking := sorted(set(entry.get("requires", ())) - FEATURES):
                excluded[name] = f"it requires {', '.join(lacking)}: upgrade sgl-prebuilt"
            else:
                variants[name] = Entry.from_json(entry)
        return cls(
            fields["language"],
            variants,
            excluded,
            # Format 1 has none of these.
            list(fields.get("arguments", [])),
            dict(fields.get("defaults", {})),
            [TunedChoice.of(*choice) for choice in fields.get("choices", [])],
            list(fields.get("heuristics", [])),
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
    #: The digest of the index of artifacts, for each kind of compiler that has some.
    artifacts: dict[str, str] = field(default_factory=dict)
    #: For `verify`: where each recorded kernel was defined, as its recording has it.
    origins: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Manifest":
        if fields["format"] not in range(1, FORMAT + 1):
            raise PackError(
                f"it has pack format {fields['format']!r}, and this release reads up to "
                f"{FORMAT}: upgrade sgl-prebuilt"
            )
        manifest = cls(**known_fields(cls, fields))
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
        if not all(map(NAME.fullmatch, manifest.artifacts)):
            raise ValueError(f"{[*manifest.artifacts]!r} are not kinds of artifact")
        return manifest


def split_signature(signature: str) -> list[str]:
    """The parameters of "a: *fp16, b: tensordesc<fp16[8, 64]>"."""
    parts = re.findall(r"(?:[^,<]|<[^>]*>?)+", signature)
    return [part.strip() for part in parts if part.strip()]


def known_fields(record: type, fields: dict[str, Any]) -> dict[str, Any]:
    """A later release may add fields. One that must not be ignored comes with a new feature."""
    return {name: fields[name] for name in record.__annotations__ if name in fields}


def unit_file(kernel: str, target: str) -> str:
    return f"{target}/{kernel}.json"


def to_json(record: Manifest | Unit) -> bytes:
    return json.dumps(asdict(record), sort_keys=True).encode() + b"\n"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
