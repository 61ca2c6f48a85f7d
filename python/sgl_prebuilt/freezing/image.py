"""Gathers all that the image is built from, and tells the user what they still have to provide."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from sgl_prebuilt.freezing import program, requirements
from sgl_prebuilt.freezing.dockerfile import APP, dockerfile, ignored
from sgl_prebuilt.freezing.secrets import known_secrets_in, secrets_in
from sgl_prebuilt.freezing.sources import Files
from sgl_prebuilt.freezing.unused import unused_patterns
from sgl_prebuilt.recording.lockfile import Recording

_MAX_NAMES = 20
_IN_ANY_IMAGE = {
    "sh",
    "bash",
    "dash",
    "env",
    "nice",
    "nohup",
    "setsid",
    "stdbuf",
    "taskset",
    "timeout",
}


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
    texts = {file: os.fsdecode(file.read_bytes()) for file in files.sources.values()}
    finders = {file: secrets_in if file in files.scripts else known_secrets_in for file in texts}
    private = [file for file, text in texts.items() if any(finders[file](text))]
    copied = {place: file for place, file in files.sources.items() if file not in private}
    for place, file in copied.items():
        (target := staging / APP / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    (words, secrets), (variables, withheld) = program.entry_point(command), program.variables_of()
    unused = unused_patterns(packages, recording)
    text = dockerfile(words, variables, packages, unused, port, bool(copied))
    (staging / "Dockerfile").write_text(text)
    (staging / ".dockerignore").write_text(ignored())
    notes: dict[str, Sequence[object]] = {
        f"mount these in the container, where {Path.cwd()} is {program.HOME}": files.others,
        "these seem to hold a secret, and were not copied. Remove it, or mount them": private,
        "these stand for secrets in the command, so set them in the container": secrets,
        f"edit the copies of these, since the image has {program.HOME} and /opt/venv instead": [
            file
            for file in copied.values()
            if file in files.scripts and program.names_this_machine(texts[file])
        ],
        "add this program to the Dockerfile, with the files that it reads": _foreign(command[0]),
        "these may decide what is compiled, so give the container the same values": withheld,
    }
    return [f"{lead}: {_some(names)}" for lead, names in notes.items() if names]


def _foreign(name: str) -> list[str]:
    """Unless the image has it."""
    path = Path(shutil.which(name) or "/").absolute()
    is_ours = path.is_relative_to(Path.cwd()) or path.parent == Path(sys.executable).parent
    return [] if is_ours or path.name in _IN_ANY_IMAGE else [name]


def _some(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
    return ", ".join(map(str, names[:_MAX_NAMES])) + more
