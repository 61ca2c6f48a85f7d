"""Writes what a process has compiled to the journal. The program goes on whatever happens."""

import atexit
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sgl_prebuilt._shared.privacy import without_home
from sgl_prebuilt.capture import events
from sgl_prebuilt.capture.misses import Miss
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.recording import collected
from sgl_prebuilt.recording.artifacts.section import ArtifactSection, distributions_of
from sgl_prebuilt.recording.collected import CollectedMiss
from sgl_prebuilt.recording.distributions import installed
from sgl_prebuilt.recording.journal import Journal, note_name
from sgl_prebuilt.recording.lockfile import Recording


def collect(request: Request, miss: Miss, folder: str) -> None:
    """For the next `freeze`, with the details that can hold no user's data."""
    shown = replace(miss, details=miss.impersonal or miss.details)
    text = without_home(shown.text(request.name))
    found = CollectedMiss(request.kind, request.name, miss.reason.value, text, request.key)
    try:
        collected.save(found, Path(folder))
    except OSError as error:
        events.warn(f"cannot collect misses in {folder}: {error.strerror}")


class Keeper:
    def __init__(self, journal: Sequence[str]) -> None:
        self.journal = Journal(*map(Path, journal))
        self._unsaved: dict[str, Recording] = {}
        #: Licences can be far larger than an artifact, so a process notes each only once.
        self._licensed: set[tuple[str, str]] = set()
        atexit.register(self._retry)

    def keep(self, kind: str, artifact: Artifact, contents: Iterable[bytes]) -> None:
        try:
            reason = without_home(artifact.unsupported)
            section = ArtifactSection.of(replace(artifact, unsupported=reason), contents)
        except RecordingError as error:
            reason = without_home(str(error))
            refused = Artifact(artifact.name, artifact.key, artifact.origin, unsupported=reason)
            section = ArtifactSection.of(refused, [])
        for name, package in distributions_of(section.artifacts.values()).items():
            if (kind, name) not in self._licensed:
                self._licensed.add((kind, name))
                with suppress(OSError):  # `build` says which licences it lacks
                    if is_plain_path(name) and (owner := installed(*package)):
                        section.licences.add(name, owner.licences())
        self.save({kind: section})

    def save(self, note: Recording) -> None:
        """At once, since workers are often killed."""
        self._unsaved[note_name()] = note
        self._retry()

    def _retry(self) -> None:
        for name, note in list(self._unsaved.items()):
            try:
                self.journal.save(name, note)
            except OSError as error:
                events.warn(f"cannot save what was compiled, and will try again: {error.strerror}")
                return
            self._unsaved.pop(name, None)
