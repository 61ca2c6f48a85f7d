"""The licence files that a section of a recording carries, so that `build` needs no libraries."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.pack.manifest import digest


@dataclass
class Licences:
    #: By NAME-VERSION: the `licence_name` of each of its licence files, by the file's path.
    distributions: dict[str, dict[str, str]] = field(default_factory=dict)
    licences: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Licences":
        """Reads its own fields among those of the section."""
        found = Licences(fields.get("distributions", {}), fields.get("licences", {}))
        for name, text in found.licences.items():
            if name != licence_name(text):
                raise RecordingError(f"the licence {name!r} was edited: record it again")
        for distribution, files in found.distributions.items():
            for path, name in files.items():
                if not is_plain_path(f"{distribution}/{path}"):
                    raise RecordingError(f"{distribution!r} has a licence file named {path!r}")
                if name not in found.licences:
                    raise RecordingError(f"the text of {distribution}/{path} is missing")
        return found

    def to_json(self) -> dict[str, Any]:
        tables = {"distributions": self.distributions, "licences": self.licences}
        return {name: sorted_tables(table) for name, table in tables.items() if table}

    def add(self, distribution: str, texts: dict[str, str]) -> None:
        """`texts` are by their paths."""
        self.distributions[distribution] = {path: licence_name(t) for path, t in texts.items()}
        self.licences |= {licence_name(text): text for text in texts.values()}

    def include(self, later: "Licences") -> None:
        self.distributions.update(later.distributions)
        self.licences.update(later.licences)

    def only(self, wanted: Collection[str]) -> "Licences":
        distributions = {name: f for name, f in self.distributions.items() if name in wanted}
        texts = {name for files in distributions.values() for name in files.values()}
        return Licences(distributions, {name: self.licences[name] for name in texts})

    def files(self) -> dict[str, bytes]:
        """By NAME-VERSION/PATH."""
        return {
            f"{distribution}/{path}": licence_bytes(self.licences[name])
            for distribution, files in self.distributions.items()
            for path, name in files.items()
        }


def licence_name(text: str) -> str:
    return digest(licence_bytes(text))[:16]


def licence_text(data: bytes) -> str:
    """Whatever the file's encoding, `licence_bytes` gives it back."""
    return data.decode(errors="surrogateescape")


def licence_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def sorted_tables(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: sorted_tables(inner) for name, inner in sorted(value.items())}
    return value
