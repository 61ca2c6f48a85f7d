"""The recording format (docs/pack-format.md): its records, and how recordings merge."""

import base64
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from sgl_prebuilt._shared.publishing import write_whole
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.manifest import NAME, Constant, TunedChoice, digest
from sgl_prebuilt.recording.conflicts import conflict_sides

FORMAT = 2
MAX_BYTES = 64 * 2**20
#: The entry point group in which an installed wheel says that it holds recorded kernels.
ENTRY_POINTS = "sgl_prebuilt.recordings"

Value = TypeVar("Value")


class NewerFormat(RecordingError):
    """A later release wrote it."""


@dataclass(frozen=True)
class Specialisation:
    """One specialisation: all that Triton's code for a launch depends on, beside its source."""

    signature: str
    #: What is no plain value is {"expression": Python}.
    constants: dict[str, Constant | dict[str, str]]
    options: dict[str, Any]
    #: The feature that keeps it out of a pack, if one does.
    unsupported: str = ""
    #: The capabilities that it has run on, and the name that `repr=` gave its code.
    gpus: tuple[int, ...] = ()
    symbol: str = ""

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
class Recording:
    triton: str
    #: By the name of their source.
    kernels: dict[str, RecordedFunction] = field(default_factory=dict)
    #: The lines of a Python file for each @triton.jit function, named by `source_name`.
    sources: dict[str, list[str]] = field(default_factory=dict)
    #: The bitcode files that variants link, named by `library_name`.
    libraries: dict[str, bytes] = field(default_factory=dict)

    @property
    def variant_count(self) -> int:
        return sum(len(kernel.variants) for kernel in self.kernels.values())


def source_name(function: str, lines: list[str]) -> str:
    """A file imports the functions that it calls by these names, so this covers them too."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", function)[:80]
    return f"{plain}_{_fingerprint(json.dumps(lines))}"


def library_name(data: bytes) -> str:
    return f"library_{digest(data)[:16]}.bc"


def merge(recordings: Iterable[Recording]) -> Recording:
    """Keeps everything. Of two choices for one key, the later recording's comes first."""
    first, *others = recordings
    merged = Recording(first.triton)
    for recording in (first, *others):
        if recording.triton != merged.triton:
            raise RecordingError(
                f"recordings made with Triton {merged.triton} and {recording.triton} do not merge"
            )
        merged.sources.update(recording.sources)
        merged.libraries.update(recording.libraries)
        for name, kernel in recording.kernels.items():
            into = merged.kernels.setdefault(name, RecordedFunction(kernel.function, kernel.module))
            into.gpus = sorted({*into.gpus, *kernel.gpus})
            for variant, launch in kernel.variants.items():
                known = into.variants.get(variant, launch)
                gpus = tuple(sorted({*known.gpus, *launch.gpus}))
                symbol = launch.symbol or known.symbol
                into.variants[variant] = replace(launch, gpus=gpus, symbol=symbol)
            into.choices += reversed(kernel.choices)
    for kernel in merged.kernels.values():
        kernel.choices = list(dict.fromkeys(reversed(kernel.choices)))
    return merged


def read(path: Path) -> Recording:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RecordingError(f"it is larger than the limit of {MAX_BYTES} bytes")
        data = path.read_bytes()
        sides = conflict_sides(data)
        return _join(sides, path) if sides else parse(data)
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from None


def _join(sides: list[bytes], path: Path) -> Recording:
    """Resolves a merge conflict. The digests show whether each side is still whole."""
    try:
        recordings = list(map(parse, sides))
    except RecordingError:
        name = shlex.quote(path.name)
        raise RecordingError(
            "it has a git merge conflict that cannot be resolved from the file alone. In its "
            f"folder, run: git show :3:./{name} > theirs.lock && git checkout --ours {name} && "
            f"sgl-prebuilt record -o {name} --merge theirs.lock"
        ) from None
    return merge(recordings)


def write(recording: Recording, path: Path) -> None:
    text = serialise(recording, indent=1) + "\n"
    if len(text) > MAX_BYTES:
        raise RecordingError(f"{path} would be larger than the limit of {MAX_BYTES} bytes")
    write_whole(path.resolve(), text.encode())


def serialise(recording: Recording, indent: int | None = None) -> str:
    kernels = {
        name: {
            **vars(kernel),
            "variants": {
                variant: {key: value for key, value in asdict(launch).items() if value != ""}
                for variant, launch in sorted(kernel.variants.items())
            },
            "choices": [choice._asdict() for choice in kernel.choices],
        }
        for name, kernel in sorted(recording.kernels.items())
    }
    sources = dict(sorted(recording.sources.items()))
    fields = {"format": FORMAT, "triton": recording.triton, "kernels": kernels, "sources": sources}
    libraries = {n: base64.b64encode(d).decode() for n, d in sorted(recording.libraries.items())}
    return json.dumps({**fields, "libraries": libraries}, indent=indent)


def parse(data: bytes) -> Recording:
    try:
        fields = json.loads(data, object_pairs_hook=_unique)
        if fields["format"] not in range(1, FORMAT + 1):
            raise NewerFormat(
                f"it has recording format {fields['format']!r:.20}, and this release reads up to "
                f"{FORMAT}: upgrade sgl-prebuilt"
            )
        kernels = {name: _parse_kernel(kernel) for name, kernel in fields["kernels"].items()}
        libraries = {n: base64.b64decode(text) for n, text in fields.get("libraries", {}).items()}
        recording = Recording(_typed(fields["triton"], str), kernels, fields["sources"], libraries)
        _check_names(recording)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecordingError(f"it is no recording, or a damaged one ({error!r:.200})") from None
    return recording


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two entries with one name, and drop the other in silence."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise RecordingError(
                f"it has {name!r:.100} twice, as a line-by-line merge can leave it. Take both "
                "versions of the file, and join them with `sgl-prebuilt record --merge`"
            )
    return fields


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
) -> Specialisation:
    return Specialisation(
        _typed(signature, str),
        _typed(constants, dict),
        _typed(options, dict),
        _typed(unsupported, str),
        tuple(_typed(gpu, int) for gpu in gpus),
        _typed(symbol, str),
    )


def _parse_choice(key: Any, config: Any, gpu: Any, variant: Any) -> TunedChoice:
    return TunedChoice(
        _typed(key, str), _typed(config, str), _typed(gpu, int), _typed(variant, str)
    )


def _check_names(recording: Recording) -> None:
    """Names are digests, and launches are served by name: an edit would serve other code."""
    edited = "{} was edited, and no longer matches its name: record it again"
    for name, lines in recording.sources.items():
        if not NAME.fullmatch(name) or name != source_name(name.rpartition("_")[0], lines):
            raise RecordingError(edited.format(f"the source {name!r}"))
    for name, data in recording.libraries.items():
        if name != library_name(data):
            raise RecordingError(edited.format(f"the library {name!r}"))
    for name, kernel in recording.kernels.items():
        if name not in recording.sources:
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
