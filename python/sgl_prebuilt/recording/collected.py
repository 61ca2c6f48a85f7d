"""A folder of misses from production (reference/formats.md), which the next `freeze` reads.

Each miss is a file of its own, so that any number of machines can write there. A launch of a
`@triton.jit` kernel can be built from its record, and so also leaves a note, as a journal has them.
"""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.journal import note_name

FORMAT = 1
_SUFFIX = ".miss"


class CollectedMiss(NamedTuple):
    kind: str
    name: str
    reason: str
    text: str
    key: str


class Collected(NamedTuple):
    #: Each with the number of processes that met it.
    misses: Counter[CollectedMiss]
    launches: list[lockfile.Recording]
    #: A full disk or a kill may leave some.
    damaged: list[Path]


def journal_in(folder: str) -> tuple[str, str]:
    """The arguments of the `Journal` for the launches."""
    return f"{folder}/launches", folder


def save(miss: CollectedMiss, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    data = json.dumps({"format": FORMAT, **miss._asdict()}).encode() + b"\n"
    write_shared(folder / Path(note_name()).with_suffix(_SUFFIX), data, folder)


def read(folder: Path) -> Collected:
    """Also from the folders inside it. It changes nothing there."""
    if not folder.is_dir():
        raise RecordingError(f"{folder} is no folder: name the one that SGLPREBUILT_MISSES named")
    found = Collected(Counter(), [], [])
    for file in sorted(folder.rglob("*"), key=lambda file: file.name):
        try:
            if file.suffix == ".note":
                found.launches.append(lockfile.parse(file.read_bytes()))
            elif file.suffix == _SUFFIX:
                found.misses[_parse(file.read_bytes())] += 1
        except lockfile.NewerFormat as error:
            raise RecordingError(f"{file}: {error}") from None
        except (RecordingError, ValueError, LookupError, TypeError):
            found.damaged.append(file)
    return found


def _parse(data: bytes) -> CollectedMiss:
    if (fields := json.loads(data))["format"] > FORMAT:
        raise lockfile.NewerFormat("a later release wrote it: upgrade sgl-prebuilt")
    return CollectedMiss(*(str(fields[name]) for name in CollectedMiss._fields))
