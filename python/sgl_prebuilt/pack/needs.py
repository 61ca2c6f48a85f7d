"""What an artifact's native code needs of the machine that loads it, read from the code itself."""

from collections.abc import Iterable
from dataclasses import dataclass

from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.manylinux import (
    OLDEST,
    first_platform,
    is_system_version,
    newest_of_each_family,
)
from sgl_prebuilt.pack.reader import Pack

#: By ELF's number for the machine.
_CPUS = {62: "x86_64", 183: "aarch64"}
_CUDA = 190


@dataclass(frozen=True)
class Needs:
    #: Empty if there is no code for a CPU.
    cpu: str
    #: The newest symbol versions that it uses of the system's libraries, such as "GLIBC_2.34".
    versions: list[str]
    libraries: list[str]
    #: Its RPATH and RUNPATH.
    search_paths: list[str]

    @property
    def glibc(self) -> int | None:
        """The oldest manylinux platform that it runs on, or None if it runs on none."""
        platforms = [first_platform(version, self.cpu) for version in self.versions]
        if None in platforms or any("musl" in library for library in self.libraries):
            return None
        return max([OLDEST, *filter(None, platforms)])

    @property
    def platform(self) -> str:
        """As a wheel's tag has it."""
        if not self.cpu:
            return "any"
        return f"manylinux_2_{self.glibc}_{self.cpu}" if self.glibc else f"linux_{self.cpu}"


def needs_of(files: Iterable[bytes]) -> Needs:
    """Raises ValueError if one is an ELF file that cannot be read, or is for an unknown CPU."""
    return joined(_needs_of_binary(Elf(data)) for data in files if _is_for_a_cpu(data))


def needs_of_artifact(artifact: Artifact, files: Iterable[bytes]) -> Needs:
    try:
        return needs_of(files)
    except ValueError as error:
        raise PackError(f"cannot tell what {artifact.name} needs: {error}") from None


def joined(parts: Iterable[Needs]) -> Needs:
    parts = list(parts)
    if len(cpus := sorted({part.cpu for part in parts} - {""})) > 1:
        raise ValueError(f"it has code for both {' and '.join(cpus)}")
    return Needs(
        "".join(cpus),
        newest_of_each_family(version for part in parts for version in part.versions),
        sorted({library for part in parts for library in part.libraries}),
        sorted({path for part in parts for path in part.search_paths}),
    )


def needs_in(pack: Pack) -> list[tuple[Artifact, Needs]]:
    """Reads every file of every artifact, and so checks it against its digest."""
    return [
        (found, needs_of_artifact(found, (pack.artifact_file(found, name) for name in found.files)))
        for kind in pack.manifest.artifacts
        for found in pack.artifacts(kind)
    ]


def _is_for_a_cpu(data: bytes) -> bool:
    return data.startswith(b"\x7fELF") and int.from_bytes(data[18:20], "little") != _CUDA


def _needs_of_binary(elf: Elf) -> Needs:
    if elf.machine not in _CPUS:
        known = " nor ".join(_CPUS.values())
        raise ValueError(f"it has code for ELF machine {elf.machine}, which is neither {known}")
    return Needs(
        _CPUS[elf.machine],
        list(filter(is_system_version, elf.needed_versions())),
        elf.needed(),
        [path for paths in elf.search_paths() for path in paths.split(":")],
    )
