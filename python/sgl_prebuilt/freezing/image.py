"""Gathers all that the image is built from, and tells the user what they still have to provide."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from sgl_prebuilt.freezing import program, requirements
from sgl_prebuilt.freezing.dockerfile import APP, dockerfile, ignored
from sgl_prebuilt.freezing.sources import Files
from sgl_prebuilt.freezing.unused import unused_patterns
from sgl_prebuilt.recording.lockfile import Recording

_MAX_NAMES = 20


def gather(
    staging: Path,
    command: Sequence[str],
    recording: Recording,
    files: Files,
    port: int | None,
) -> list[str]:
    """Writes into `staging`, and returns notes for the user."""
    packages = requirements.installed()
    requirements.write_requirements(packages, staging)
    for place, file in files.sources.items():
        (target := staging / APP / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    (words, secrets), (variables, withheld) = program.entry_point(command), program.variables_of()
    unused = unused_patterns(packages, recording)
    text = dockerfile(words, variables, packages, unused, port, bool(files.sources))
    (staging / "Dockerfile").write_text(text)
    (staging / ".dockerignore").write_text(ignored())
    notes: dict[str, Sequence[object]] = {
        f"mount these in the container, where {Path.cwd()} is {program.HOME}": files.others,
        "the image has none of the command's secrets, so set these in the container": secrets,
        "these may decide what is compiled, so give the container the same values": withheld,
    }
    return [f"{lead}: {_some(names)}" for lead, names in notes.items() if names]


def _some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
    return ", ".join(map(str, names[:_MAX_NAMES])) + more
