"""A run's temporary folder. No process owns it: whoever finds it unused removes it.

A process uses it if its environment names it, or if it holds the marker. /proc shows both, but not
from inside a sandbox, and a lock shows the latter, but not on every file system.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root, is_noexec
from sgl_prebuilt.capture import processes, variables
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.manifest import digest

PREFIX = "sgl-prebuilt-run-"


def make(holds_code: bool) -> str:
    """Other users may pass through it, to reach the stand-ins. Raises RecordingError."""
    failure = None
    for parent in _parents(holds_code):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_unused(parent.glob(f"{PREFIX}*"))
            folder = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{_machine()}-", dir=parent.resolve()))
            private(str(folder)).mkdir(mode=0o700)
            (marker := folder / "new").write_bytes(b"\n")
            marker.chmod(0o644)
            variables.hold(str(marker))
            marker.rename(folder / variables.MARKER)  # so that nobody finds it unused meanwhile
            folder.chmod(0o711)
        except OSError as error:
            failure = error
        else:
            return str(folder)
    raise RecordingError(f"set TMPDIR to a folder that can be written: {failure}")


def make_events_file(folder: str) -> str:
    """Any user may append to it, but only the run's processes know its name."""
    path = Path(folder, f"events-{os.urandom(12).hex()}")
    path.write_bytes(b"\n")  # an empty file cannot be mapped
    path.chmod(0o666)
    return str(path)


def private(folder: str) -> Path:
    return Path(folder, "private")


def is_ours(folder: str | Path) -> bool:
    """Whether it is still there, and belongs to this user."""
    with suppress(OSError):
        places = Path(folder), Path(folder, variables.MARKER)
        return bool(folder) and all(place.lstat().st_uid == os.geteuid() for place in places)
    return False


def is_real(program: str) -> bool:
    """Whether this machine has it, outside the folders of runs."""
    entries = (entry for entry in os.get_exec_path() if PREFIX not in entry)
    return PREFIX not in program and bool(shutil.which(program, path=os.pathsep.join(entries)))


def leave(folder: str) -> bool:
    """Removes it if no other process uses it, and returns whether it is gone."""
    for path in [path for path in variables.mappings if path.startswith(f"{folder}/")]:
        del variables.mappings[path]
    _remove_unused([Path(folder)], ignoring=processes.own_pid())
    return not is_ours(folder)


def _remove_unused(folders: Iterable[Path], ignoring: int | None = None) -> None:
    # Processes of another node or container cannot be seen from here.
    ours = (at for at in folders if _machine() in at.name and is_ours(at))
    unused = {os.fsencode(at.name): at for at in ours if not _is_locked(at)}
    pids = sorted(processes.all_pids() - {ignoring}, reverse=True) if unused else []
    for pid, file in ((pid, file) for file in ("environ", "maps") for pid in pids):
        text = processes.read(pid, file)
        if not (unused := {name: at for name, at in unused.items() if name not in text}):
            return
    for folder in unused.values():
        shutil.rmtree(folder, ignore_errors=True)


def _is_locked(folder: Path) -> bool:
    try:
        with (folder / variables.MARKER).open("r+b") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or processes.own_pid() is None
    return False


def _parents(holds_code: bool) -> Iterator[Path]:
    with suppress(OSError):
        usual = Path(tempfile.gettempdir())
        if holds_code and is_noexec(usual):  # an installed pack's code is loaded in place
            with suppress(RuntimeError):  # there is no home folder
                yield cache_root()
        yield usual
    yield Path("/dev/shm")  # which a container with a read-only root still has


@cache
def _machine() -> str:
    """Equal for two processes only if each can see the other."""
    facts = b""
    with suppress(OSError):
        facts = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        facts += b"".join(bytes(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "user"))
    return digest(facts)[:8]
