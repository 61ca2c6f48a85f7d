"""Writes a file atomically, so that no reader sees part of it."""

import os
import signal
import threading
from pathlib import Path

from sgl_prebuilt.errors import Error

#: The same temporary name for every file, so that a write cleans up after one that was killed.
PARTIAL = ".sgl-prebuilt.partial"


def write_whole(path: Path, data: bytes, mode: int | None = None) -> None:
    """The caller holds a lock that covers the folder. Without `mode`, the umask decides."""
    partial = path.with_name(PARTIAL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            partial.chmod(mode)
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def write_shared(path: Path, data: bytes, staging: Path) -> None:
    """For a temporary file that several may write at once. `staging` is on the same disk."""
    partial = staging / f"{PARTIAL}-{os.getpid()}-{threading.get_native_id()}"
    partial.write_bytes(data)
    partial.replace(path)
