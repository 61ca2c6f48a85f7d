"""Where a recording's functions came from, and under which licences (docs/pack-format.md)."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.manifest import digest


@dataclass(frozen=True)
class Origin:
    """One place where a kernel, or a function that was passed to one, is defined."""

    #: Its `__qualname__`.
    name: str
    #: From the recording's folder. Empty if the module is an installed one, found by its name.
    file: str
    #: A digest of the text of each definition that it depends on, by name.
    definitions: dict[str, str]
    #: The top-level packages that were read to find those.
    packages: list[str]
    #: For its module and those of the functions that it calls: the distribution, or "" for none.
    distributions: dict[str, str]


@dataclass
class Provenance:
    #: By the name of the source, and then by module, since libraries copy each other's kernels.
    origins: dict[str, dict[str, Origin]] = field(default_factory=dict)
    #: By NAME-VERSION: the `licence_name` of each of its licence files, by the file's path.
    distributions: dict[str, dict[str, str]] = field(default_factory=dict)
    licences: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Provenance":
        """Reads its own fields among those of the section."""
        origins = {
            source: {module: _parse_origin(origin) for module, origin in places.items()}
            for source, places in fields.get("origins", {}).items()
        }
        provenance = cls(origins, fields.get("distributions", {}), fields.get("licences", {}))
        for name, text in provenance.licences.items():
            if name != licence_name(text):
                raise RecordingError(f"the licence {name!r} was edited: record it again")
        for distribution, files in provenance.distributions.items():
            for path, name in files.items():
                if not is_plain_path(f"{distribution}/{path}"):
                    raise RecordingError(f"{distribution!r} has a licence file named {path!r}")
                if name not in provenance.licences:
                    raise RecordingError(f"the text of {distribution}/{path} is missing")
        return provenance

    def to_json(self) -> dict[str, Any]:
        return {name: _sorted(value) for name, value in asdict(self).items() if value}

    def update(self, later: "Provenance") -> None:
        for source, places in later.origins.items():
            self.origins.setdefault(source, {}).update(places)
        self.distributions.update(later.distributions)
        self.licences.update(later.licences)

    def of(self, sources: Collection[str]) -> "Provenance":
        """The part that these sources need."""
        origins = {source: places for source, places in self.origins.items() if source in sources}
        used = {name for _, name in self.owners(origins)}
        distributions = {name: files for name, files in self.distributions.items() if name in used}
        texts = {name for files in distributions.values() for name in files.values()}
        return Provenance(origins, distributions, {name: self.licences[name] for name in texts})

    def owners(self, sources: Iterable[str]) -> set[tuple[str, str]]:
        """(module, distribution) for these functions and all that they call."""
        return {
            owner
            for source in sources
            for origin in self.origins.get(source, {}).values()
            for owner in origin.distributions.items()
        }


def licence_name(text: str) -> str:
    return digest(licence_bytes(text))[:16]


def licence_text(data: bytes) -> str:
    """Whatever the file's encoding, `licence_bytes` gives it back."""
    return data.decode(errors="surrogateescape")


def licence_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def is_plain_path(path: str) -> bool:
    """Whether it stays inside its folder, and fits on a line of a wheel's metadata."""
    return path.isprintable() and "\\" not in path and not {"", ".", ".."} & set(path.split("/"))


def _parse_origin(fields: dict[str, Any]) -> Origin:
    origin = Origin(**fields)
    texts = [*origin.definitions.values(), *origin.packages, *origin.distributions.values()]
    if not all(isinstance(text, str) for text in (origin.name, origin.file, *texts)):
        raise TypeError(f"the origin of {origin.name!r} holds something other than text")
    return origin


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _sorted(inner) for name, inner in sorted(value.items())}
    return value
