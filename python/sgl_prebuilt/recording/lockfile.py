"""A recording as a file (reference/formats.md): a section for each kind of compiler."""

import codecs
import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.publishing import write_whole
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.files import LFS_POINTER, is_lfs_pointer
from sgl_prebuilt.pack.manifest import NAME
from sgl_prebuilt.recording.artifacts.section import ArtifactSection, artifact_sections
from sgl_prebuilt.recording.conflicts import AFTER_A_MERGE, conflict_sides, share_tables
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.layout import laid_out
from sgl_prebuilt.recording.sections import KERNELS, Section

FORMAT = 3
MAX_BYTES = 512 * 2**20

#: By the kind of compiler.
Recording = dict[str, Section]


class NewerFormat(RecordingError):
    """A later release wrote it."""


def section_type(kind: str) -> type[Section]:
    """A kind that only a later release can serve is still read, merged and built."""
    return TritonSection if kind == KERNELS else ArtifactSection


def merge(recordings: Iterable[Recording]) -> Recording:
    """Keeps everything. Where two disagree, the later one is preferred."""
    sections = defaultdict(list)
    for recording in recordings:
        for compiler, section in recording.items():
            sections[compiler].append(section)
    for compiler, parts in sections.items():
        if len(versions := sorted({part.version for part in parts})) > 1:
            made_with = f"{compiler.capitalize()} {' and '.join(versions)}"
            raise RecordingError(f"recordings made with {made_with} do not merge")
    return {compiler: section_type(compiler).merged(parts) for compiler, parts in sections.items()}


def without_empty_sections(recording: Recording) -> Recording:
    empty = {kind for kind, part in artifact_sections(recording).items() if not part.artifacts}
    return {kind: section for kind, section in recording.items() if kind not in empty}


def is_recording(path: Path) -> bool:
    """Or else a wheel. Only a missing or damaged file is judged by its name, to word the error."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1024).removeprefix(codecs.BOM_UTF8).lstrip()
        if start.startswith((b"{", b"PK")):
            return start.startswith(b"{")
    return path.suffix != ".whl" and not path.is_dir()


def read(path: Path, only: str = "") -> Recording:
    """With `only`, it may leave out the other kinds, whose files take long to check."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RecordingError(f"it is larger than the limit of {MAX_BYTES} bytes")
        data = path.read_bytes()
        sides = conflict_sides(data)
        if is_lfs_pointer(path):
            raise RecordingError(_lfs_conflict(path) if sides else f"it is {LFS_POINTER}")
        if not data.strip():
            raise RecordingError("it is empty. Was the command that wrote or fetched it cut short?")
        if data.startswith(b"PK"):
            raise RecordingError("it is a wheel or another zip archive, not a recording")
        return _join(sides, path) if sides else parse(data, only)
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
    except RecordingError as error:
        raise RecordingError(f"{path}: {error}") from None


def _lfs_conflict(path: Path) -> str:
    name = shlex.quote(path.name)
    return (
        "it is a Git LFS pointer with a merge conflict. In its folder, run: "
        f"git cat-file --filters :3:./{name} > theirs.lock && git checkout --ours {name} && "
        f"sgl-prebuilt record -o {name} --merge theirs.lock"
    )


def read_if_any(path: Path, only: str = "") -> Recording:
    return read(path, only) if path.exists() and path.stat().st_size > 0 else {}


def _join(sides: list[bytes], path: Path) -> Recording:
    """Resolves a merge conflict. The digests show whether each side is still whole."""
    try:
        with _refusing_damage():
            ours, theirs = map(_sections, sides)
            share_tables(ours, theirs)
            recordings = [_from_json(ours), _from_json(theirs)]
    except RecordingError:
        name = shlex.quote(path.name)
        raise RecordingError(
            "it has a git merge conflict that cannot be resolved from the file alone. In its "
            f"folder, run: git show :3:./{name} > theirs.lock && git checkout --ours {name} && "
            f"sgl-prebuilt record -o {name} --merge theirs.lock"
        ) from None
    return merge(recordings)


def write(recording: Recording, path: Path) -> None:
    from sgl_prebuilt.recording.migration import migrated  # slow, and few processes write

    text = serialise(without_empty_sections(migrated(recording)), indent=1) + "\n"
    if len(text) > MAX_BYTES:
        raise RecordingError(f"{path} would be larger than the limit of {MAX_BYTES} bytes")
    write_whole(path.resolve(), text.encode())


def serialise(recording: Recording, indent: int | None = None) -> str:
    sections = {compiler: recording[compiler].to_json() for compiler in sorted(recording)}
    if indent is None:
        return json.dumps({"format": FORMAT, **sections})
    return laid_out(FORMAT, sections, indent)


def parse(data: bytes, only: str = "") -> Recording:
    with _refusing_damage():
        return _from_json({k: part for k, part in _sections(data).items() if only in ("", k)})


def _sections(data: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(data, object_pairs_hook=_unique)
    if (number := fields.pop("format")) == 1:  # which held Triton's section alone
        fields = {"triton": {"version": fields.pop("triton"), **fields}}
    elif number not in range(2, FORMAT + 1):
        raise NewerFormat(
            f"it has recording format {number!r:.20}, and this release reads up to {FORMAT}: "
            "upgrade sgl-prebuilt"
        )
    for kind in fields.keys() - {KERNELS}:
        if not NAME.fullmatch(kind) or "artifacts" not in fields[kind]:
            raise NewerFormat(f"it has a section for {kind!r:.40}: upgrade sgl-prebuilt")
    return fields


def _from_json(sections: dict[str, Any]) -> Recording:
    found = {name: section_type(name).from_json(fields) for name, fields in sections.items()}
    return without_empty_sections(found)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecordingError(f"it is no recording, or a damaged one ({error!r:.200})") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two entries with one name, and drop the other in silence."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise RecordingError(f"it has {name!r:.100} twice. {AFTER_A_MERGE}")
    return fields
