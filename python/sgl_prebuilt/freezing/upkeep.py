"""Keeps a frozen recording current: adds what production has missed, and drops what is stale."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt._shared.messages import counted
from sgl_prebuilt.capture.misses import RECORD_IT
from sgl_prebuilt.pack.artifacts import Artifact, is_named
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.artifacts.section import artifact_sections
from sgl_prebuilt.recording.collected import Collected
from sgl_prebuilt.recording.kernels.checking import check_triton
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.lockfile import Recording
from sgl_prebuilt.recording.pruning import prune
from sgl_prebuilt.recording.sections import KERNELS, Unwanted

Say = Callable[[str], None]


def drop_other_triton(path: Path, say: Say) -> None:
    """One recording holds the kernels of one Triton, so new ones could not be added."""
    with locked(path.parent):
        recording = lockfile.read_if_any(path)
        if KERNELS in recording and not _is_current(recording):
            say(f"removed the kernels of Triton {recording.pop(KERNELS).version}, which is gone")
            lockfile.write(recording, path)


def drop_changed(path: Path, say: Say) -> None:
    with locked(path.parent):
        left, removed = prune(lockfile.read(path), Unwanted(changed=True), path.resolve().parent)
        if removed:
            lockfile.write(left, path)
    for line in removed:
        say(f"removed what is out of date: {line}")


def add_launches(path: Path, found: Collected, say: Say) -> None:
    current = list(filter(_is_current, found.launches))
    if ignored := len(found.launches) - len(current) + len(found.damaged):
        say(f"ignored {counted(ignored, 'file')} of misses: damaged, or from another Triton")
    if current:
        with locked(path.parent):
            # These come first, so that they replace nothing that was recorded here.
            lockfile.write(lockfile.merge([*current, lockfile.read_if_any(path)]), path)


def requests_to_add(found: Collected, before: Recording, after: Recording) -> Iterator[str]:
    """For each miss that cannot be built from its record, and that no request has met since."""
    known = {artifact.identity for artifact in _artifacts(before)}
    keys = {artifact.key for artifact in _artifacts(after)}
    renewed = {artifact.name for artifact in _artifacts(after) if artifact.identity not in known}
    for miss, count in found.misses.most_common():
        if miss.kind != KERNELS and miss.key not in keys:
            doubt = " Something new of that name was recorded, which may cover it." * (
                miss.name in renewed
            )
            yield (
                f"{counted(count, 'process', 'processes')} missed this, which only a request can "
                f"record: {miss.text.removesuffix(RECORD_IT).strip()} Add one that needs it, "
                f"with --requests or in your command.{doubt}"
            )


def names_left_out(path: Path, leave_out: Sequence[str]) -> list[str]:
    """As `run --allow` knows them."""
    recording = lockfile.read(path) if leave_out else {}
    names = {a.name for a in _artifacts(recording) if any(is_named(a, n) for n in leave_out)}
    if isinstance(section := recording.get(KERNELS), TritonSection):
        kernels = section.kernels.values()
        names |= {k.function for k in kernels if {k.function, *k.variants} & {*leave_out}}
    return sorted(names)


def _is_current(recording: Recording) -> bool:
    return KERNELS in recording and check_triton(recording[KERNELS].version).state != "changed"


def _artifacts(recording: Recording) -> list[Artifact]:
    return [a for part in artifact_sections(recording).values() for a in part.artifacts.values()]
