"""The kinds of compiler that a recording can stand in for, and what each has to provide.

Each kind is a folder beside this file. Its `section.py` has a Section as `SECTION`, and its
`hooks.py` is a Hooks. Neither may import the compiler itself until a hook is called.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from sgl_prebuilt.pack.reader import Pack

if TYPE_CHECKING:
    from sgl_prebuilt.recording.journal import Journal

COMPILERS = ("triton",)


class Section(Protocol):
    """All that a recording holds for one kind of compiler."""

    #: The compiler's. Sections of different versions do not merge.
    version: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Section":
        """Raises RecordingError, or whatever reading a malformed dict raises."""

    @classmethod
    def merged(cls, sections: Sequence[Any]) -> "Section":
        """Keeps everything. Where two disagree, the later one is preferred."""

    def to_json(self) -> dict[str, Any]: ...

    def describe(self) -> list[str]:
        """A line that counts its contents, then one for each thing that the user should know."""


class Hooks(Protocol):
    #: The hooks are called once the program has imported this module.
    MODULE: str

    def record(self, journal: "Journal") -> None: ...

    def serve(self, packs: list[Pack], strict: bool) -> None: ...


def section_type(compiler: str) -> type[Section]:
    return cast(type[Section], import_module(f"{__package__}.{compiler}.section").SECTION)


def all_hooks() -> list[Hooks]:
    return [cast(Hooks, import_module(f"{__package__}.{name}.hooks")) for name in COMPILERS]
