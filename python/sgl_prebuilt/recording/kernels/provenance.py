"""Where a recording's functions came from, and under which licences (reference/formats.md)."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from sgl_prebuilt.recording.licences import Licences, licence_name, sorted_tables

__all__ = ["Origin", "Provenance", "licence_name"]


@dataclass(frozen=True)
class Origin:
    """One place where a kernel, or a function that was passed to one, is defined."""

    #: Its `__qualname__`.
    name: str
    #: A `stored_location`. Empty if the module is an installed one, found by its name.
    file: str
    #: A digest of the text of each definition that it depends on, by name.
    definitions: dict[str, str]
    #: The top-level packages that were read to find those.
    packages: list[str]
    #: For its module and those of the functions that it calls: the distribution, or "" for none.
    distributions: dict[str, str]


@dataclass
class Provenance(Licences):
    #: By the name of the source, and then by module, since libraries copy each other's kernels.
    origins: dict[str, dict[str, Origin]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Provenance":
        """Reads its own fields among those of the section."""
        origins = {
            source: {module: _parse_origin(origin) for module, origin in places.items()}
            for source, places in fields.get("origins", {}).items()
        }
        return cls(**vars(Licences.from_json(fields)), origins=origins)

    def to_json(self) -> dict[str, Any]:
        origins = {"origins": sorted_tables(asdict(self)["origins"])} if self.origins else {}
        return origins | super().to_json()

    def update(self, later: "Provenance") -> None:
        for source, places in later.origins.items():
            self.origins.setdefault(source, {}).update(places)
        self.include(later)

    def of(self, sources: Collection[str]) -> "Provenance":
        """The part that these sources need."""
        origins = {source: places for source, places in self.origins.items() if source in sources}
        used = {name for _, name in self.owners(origins)}
        return Provenance(**vars(self.only(used)), origins=origins)

    def owners(self, sources: Iterable[str]) -> set[tuple[str, str]]:
        """(module, distribution) for these functions and all that they call."""
        return {
            owner
            for source in sources
            for origin in self.origins.get(source, {}).values()
            for owner in origin.distributions.items()
        }


def _parse_origin(fields: dict[str, Any]) -> Origin:
    origin = Origin(**fields)
    texts = [*origin.definitions.values(), *origin.packages, *origin.distributions.values()]
    if not all(isinstance(text, str) for text in (origin.name, origin.file, *texts)):
        raise TypeError(f"the origin of {origin.name!r} holds something other than text")
    return origin
