"""What the two sorts of section in a recording have in common.

`@triton.jit` kernels are stored as source. Every other kind of compiler has a section of artifacts.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

KERNELS = "triton"
OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
TITLES = {
    KERNELS: "@triton.jit kernels",
    "triton_cache": "compiled Triton kernels and stubs",
    "inductor": "torch.compile's graphs and tunings",
    "native": "native modules",
    "toolkit": "what the compilers say of themselves",
    "vllm": "vLLM's saved work",
    "cute": "CuTe DSL kernels",
    "nvrtc": "NVRTC kernels",
    "flashinfer": "FlashInfer's tunings and downloads",
}


def title_of(kind: str) -> str:
    return TITLES.get(kind, kind)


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
    #: Of artifacts: NAME or NAME==VERSION, tags such as "cp312", and CPUs such as "x86_64".
    packages: Sequence[str] = ()
    pythons: Sequence[str] = ()
    cpus: Sequence[str] = ()


class Tools(Protocol):
    """For `list` and `verify`. `folder` is the one that the recording is in."""

    def describe(self, section: Any) -> list[str]:
        """A line that counts its contents, then one for each thing that the user should know."""

    def select(self, section: Any, kernel: str) -> Section | None:
        """The part with the kernels of this name, if there are any."""

    def summarise(self, section: Any) -> dict[str, Any]: ...

    def show(self, section: Any, in_full: bool) -> list[str]: ...

    def compare(self, old: Any | None, new: Any | None) -> list[dict[str, Any]]:
        """Each difference has `what`, `old` and `new`, as those between wheels do."""

    def check(self, section: Any, folder: Path) -> list[Finding]: ...
