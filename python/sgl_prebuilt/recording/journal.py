"""Holds what a recorded program has launched, until it is safely in the recording.

Each note is a small recording in a file of its own, written at once. So a kill loses nothing,
damage costs one note, and the next `record` into the same file finds whatever is left.
"""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.lockfile import Recording


@dataclass
class Notes:
    whole: dict[Path, Recording] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)


class Journal:
    def __init__(self, output: Path, spare: Path | None = None) -> None:
        self.output = output.resolve()
        #: For the notes that do not fit beside the recording, in the hope of another disk.
        self.spare = spare or cache_root() / "journals" / digest(os.fsencode(self.output))[:16]
        self._folders = (self.output.with_name(f"{self.output.name}.journal"), self.spare)

    @property
    def paths(self) -> tuple[str, str]:
        """The arguments that make this journal in another process."""
        return str(self.output), str(self.spare)

    def save(self, name: str, note: Recording) -> None:
        """Raises OSError if no folder takes it. What it leaves then shows that a note was lost."""
        data = lockfile.serialise(note).encode()
        with locked(self.output.parent):
            for folder in self._folders:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(data)
                except OSError as error:
                    failure = error
                else:
                    for other in set(self._folders) - {folder}:
                        with suppress(OSError):
                            (other / name).unlink()
                    return
        raise failure

    def files(self) -> list[Path]:
        """The oldest first."""
        found = (file for folder in self._folders for file in folder.glob("*.note"))
        return sorted(found, key=lambda file: file.name)

    def read(self) -> Notes:
        """The caller holds the lock on the recording's folder, as it does for `discard`."""
        notes = Notes()
        for file in self.files():
            try:
                notes.whole[file] = lockfile.parse(file.read_bytes())
            except lockfile.NewerFormat as error:
                raise RecordingError(f"{file}: {error}") from None
            except (RecordingError, IsADirectoryError):
                notes.damaged.append(file)
        return notes

    def discard(self, notes: Notes) -> None:
        for file in (*notes.whole, *notes.damaged):
            with suppress(IsADirectoryError):
                file.unlink()
        for folder in self._folders:
            with suppress(OSError):
                folder.rmdir()


def note_name() -> str:
    return f"{time.time_ns():020}-{os.getpid()}-{threading.get_native_id()}.note"
