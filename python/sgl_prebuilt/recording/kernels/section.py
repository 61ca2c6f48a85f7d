"""Triton's section of a recording (reference/formats.md): kernels, their variants, and tunings."""

import base64
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from sgl_prebuilt._shared.releases import release_of
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.manifest import NAME, Constant, TunedChoice, digest, split_signature
from sgl_prebuilt.recording.kernels.provenance import Provenance
from sgl_prebuilt.recording.sections import NEWEST_TRITON, OLDEST_TRITON

#: After a parameter's type in a signature.
ALIGNED = " % 16"

Value = TypeVar("Value")


@dataclass(frozen=True)
class Specialisation:
    """All that Triton's code for a launch depends on, apart from the kernel's source."""

    signature: str
    #: A value that JSON cannot hold is {"expression": Python}.
    constants: dict[str, Constant | dict[str, str]]
    options: dict[str, Any]
    #: The feature that keeps it out of a pack, if one does.
    unsupported: str = ""
    #: The capabilities that it has run on, and the name that `repr=` gave its code.
    gpus: tuple[int, ...] = ()
    symbol: str = ""
    #: One value that each run-time integer had, or two if it had several.
    samples: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @cached_property
    def params(self) -> dict[str, str]:
        """The type of each run-time parameter, with ALIGNED after it if it is."""
        pairs = (part.partition(": ") for part in split_signature(self.signature))
        return {name: kind for name, _, kind in pairs}

    def show(self, name: str) -> str:
        if name in self.params:
            kind = self.params[name].removesuffix(ALIGNED)
            if kind[0] not in "*iu" or kind == "u1":
                return kind
            aligned = "aligned" if kind[0] == "*" else "a multiple of 16"
            return f"{kind} ({aligned if ALIGNED in self.params[name] else f'not {aligned}'})"
        value = self.constants.get(name, {"expression": "absent"})
        return value["expression"] if isinstance(value, dict) else repr(value)

    def joined(self, later: "Specialisation") -> "Specialisation":
        """With all that two sightings of one specialisation have shown."""
        samples = dict(self.samples)
        for name, values in later.samples.items():
            samples[name] = tuple(dict.fromkeys((*samples.get(name, ()), *values)))[:2]
        gpus = tuple(sorted({*self.gpus, *later.gpus}))
        return replace(self, gpus=gpus, symbol=later.symbol or self.symbol, samples=samples)

    def to_json(self) -> dict[str, Any]:
        samples = " ".join(
            f"{n}={','.join(map(str, values))}" for n, values in self.samples.items()
        )
        fields = asdict(self) | {"samples": samples}
        return {key: value for key, value in fields.items() if value != ""}

    @property
    def name(self) -> str:
        identity = ("constants", "options", "signature", "unsupported")
        fields = {name: getattr(self, name) for name in identity}
        return "v" + _fingerprint(json.dumps(fields, sort_keys=True))


@dataclass
class RecordedFunction:
    function: str
    #: Where it was first seen, for the reader; a kernel is known by its source alone.
    module: str
    gpus: list[int] = field(default_factory=list)
    variants: dict[str, Specialisation] = field(default_factory=dict)
    #: The newest first.
    choices: list[TunedChoice] = field(default_factory=list)

    @property
    def unsupported(self) -> list[str]:
        """The features that keep it out of a pack."""
        return sorted({launch.unsupported for launch in self.variants.values()} - {""})


@dataclass
class TritonSection:
    version: str
    #: By the name of their source.
    kernels: dict[str, RecordedFunction] = field(default_factory=dict)
    #: The lines of a Python file for each @triton.jit function, named by `source_name`.
    sources: dict[str, list[str]] = field(default_factory=dict)
    #: The bitcode files that variants link, named by `library_name`.
    libraries: dict[str, bytes] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def variant_count(self) -> int:
        return sum(len(kernel.variants) for kernel in self.kernels.values())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TritonSection":
        kernels = {name: _parse_kernel(kernel) for name, kernel in fields["kernels"].items()}
        libraries = {n: base64.b64decode(text) for n, text in fields.get("libraries", {}).items()}
        section = cls(_typed(fields["version"], str), kernels, fields["sources"], libraries)
        section.provenance = Provenance.from_json(fields)
        _check_names(section)
        return section

    @classmethod
    def merged(cls, sections: Sequence["TritonSection"]) -> "TritonSection":
        merged = cls(sections[0].version)
        for section in sections:
            merged.sources.update(section.sources)
            merged.libraries.update(section.libraries)
            merged.provenance.update(section.provenance)
            for name, kernel in section.kernels.items():
                into = merged.kernels.setdefault(
                    name, RecordedFunction(kernel.function, kernel.module)
                )
                into.gpus = sorted({*into.gpus, *kernel.gpus})
                for variant, launch in kernel.variants.items():
                    into.variants[variant] = into.variants.get(variant, launch).joined(launch)
                into.choices += reversed(kernel.choices)
        for kernel in merged.kernels.values():
            kernel.choices = _distinct(kernel.choices)
        return merged

    def to_json(self) -> dict[str, Any]:
        kernels = {
            name: {
                **vars(kernel),
                "variants": {
                    variant: launch.to_json() for variant, launch in sorted(kernel.variants.items())
                },
                "choices": [choice._asdict() for choice in kernel.choices],
            }
            for name, kernel in sorted(self.kernels.items())
        }
        libraries = sorted(self.libraries.items())
        return {
            "version": self.version,
            "kernels": kernels,
            "sources": dict(sorted(self.sources.items())),
            "libraries": {name: base64.b64encode(data).decode() for name, data in libraries},
            **self.provenance.to_json(),
        }


def require_supported(version: str) -> None:
    release = release_of(version)
    supported = "recordings need Triton {}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
    if release < OLDEST_TRITON:
        raise RecordingError(
            f"{supported}, and this is Triton {version}. Upgrade torch to 2.10 or later, which "
            "brings a newer one"
        )
    if release > NEWEST_TRITON:
        warnings.warn(f"sgl-prebuilt: {supported}; Triton {version} is untested", stacklevel=1)


def source_name(function: str, lines: list[str]) -> str:
    """A file imports the functions that it calls by these names, so this covers them too."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", function)[:80]
    return f"{plain}_{_fingerprint(json.dumps(lines))}"


def library_name(data: bytes) -> str:
    return f"library_{digest(data)[:16]}.bc"


def _parse_kernel(fields: dict[str, Any]) -> RecordedFunction:
    gpus = [_typed(gpu, int) for gpu in fields["gpus"]]
    # Format 1 names the GPUs of a kernel only, which settles a variant's if there is just one.
    implied = {"gpus": gpus if len(gpus) == 1 else []}
    return RecordedFunction(
        _typed(fields["function"], str),
        _typed(fields["module"], str),
        gpus,
        {name: _parse_launch(**implied | launch) for name, launch in fields["variants"].items()},
        [_parse_choice(**choice) for choice in fields["choices"]],
    )


def _parse_launch(
    constants: Any,
    options: Any,
    gpus: Any,
    signature: Any = "",
    unsupported: Any = "",
    symbol: Any = "",
    samples: Any = "",
) -> Specialisation:
    return Specialisation(
        _typed(signature, str),
        _typed(constants, dict),
        _typed(options, dict),
        _typed(unsupported, str),
        tuple(_typed(gpu, int) for gpu in gpus),
        _typed(symbol, str),
        {
            n: tuple(map(int, v.split(",")))
            for n, v in (pair.split("=") for pair in samples.split())
        },
    )


def _parse_choice(key: Any, config: Any, gpu: Any, variant: Any, timings: Any = ()) -> TunedChoice:
    return TunedChoice.of(
        _typed(key, str), _typed(config, str), _typed(gpu, int), _typed(variant, str), timings
    )


def _distinct(choices: list[TunedChoice]) -> list[TunedChoice]:
    """The newest first. Each keeps its first timings, so that recording again changes nothing."""
    timings = {choice[:4]: choice.timings for choice in reversed(choices) if choice.timings}
    distinct = dict.fromkeys(choice[:4] for choice in reversed(choices))
    return [TunedChoice(*fields, timings.get(fields, ())) for fields in distinct]


def _check_names(section: TritonSection) -> None:
    """Names are digests, and launches are served by name: an edit would serve other code."""
    edited = "{} was edited, and no longer matches its name: record it again"
    for name, lines in section.sources.items():
        if not NAME.fullmatch(name) or name != source_name(name.rpartition("_")[0], lines):
            raise RecordingError(edited.format(f"the source {name!r}"))
    for name, data in section.libraries.items():
        if name != library_name(data):
            raise RecordingError(edited.format(f"the library {name!r}"))
    for name, kernel in section.kernels.items():
        if name not in section.sources:
            raise RecordingError(f"the source of {name!r} is missing")
        for variant, launch in kernel.variants.items():
            if variant != launch.name:
                raise RecordingError(edited.format(f"the variant {variant!r} of {name}"))


def _typed(value: Any, kind: type[Value]) -> Value:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _fingerprint(text: str) -> str:
    return digest(text.encode())[:16]
