"""The kinds of compiler that a recording can stand in for, and what each has to provide.

Each kind is a folder beside this file. Its `section.py` has a Section as `SECTION`, its
`hooks.py` is a Hooks and its `tools.py` is a Tools. None may import the compiler itself until a
hook is called.
"""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, cast

from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.misses import Policy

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

    def serve(self, packs: list[Pack], policy: Policy, journal: "Journal | None") -> None:
        """Misses are recorded in `journal`, if there is one."""


class Finding(NamedTuple):
    """Whether something that was recorded is still what is installed."""

    subject: str
    state: Literal["unchanged", "changed", "unchecked"]
    reason: str = ""


class Unwanted(NamedTuple):
    """What `prune` is to remove: anything that one of these describes."""

    kernels: Sequence[str] = ()
    variants: Sequence[str] = ()
    gpus: Sequence[int] = ()
    #: The kernels whose tunings are to go.
    tunings: Sequence[str] = ()
    changed: bool = False
    unsupported: bool = False


class Tools(Protocol):
    """For `list`, `verify` and `prune`. `folder` is the one that the recording is in."""

    def select(self, section: Any, kernel: str) -> Section | None:
        """The part with the kernels of this name, if there are any."""

    def summarise(self, section: Any) -> dict[str, Any]: ...

    def show(self, section: Any, in_full: bool) -> list[str]: ...

    def compare(self, old: Any | None, new: Any | None) -> list[dict[str, Any]]:
        """Each difference has `what`, `old` and `new`, as those between wheels do."""

    def check(self, section: Any, folder: Path) -> list[Finding]: ...

    def prune(self, section: Any, unwanted: Unwanted, folder: Path) -> tuple[Section, list[str]]:
        """What is left, and a line for each thing that is not."""


def tools_for(compiler: str) -> Tools:
    return cast(Tools, import_module(f"{__package__}.{compiler}.tools"))


def section_type(compiler: str) -> type[Section]:
    return cast(type[Section], import_module(f"{__package__}.{compiler}.section").SECTION)


def all_hooks() -> list[Hooks]:
    return [cast(Hooks, import_module(f"{__package__}.{name}.hooks")) for name in COMPILERS]
