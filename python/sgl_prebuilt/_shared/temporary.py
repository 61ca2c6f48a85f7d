"""A temporary folder that the next run removes, if this one is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "lock"


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def held_folder(
    prefix: str, parent: Path, clear: Callable[[Path], None] = remove
) -> Iterator[Path]:
    """First calls `clear` for each folder with this prefix that no process holds any more."""
    for abandoned in parent.absolute().glob(f"{prefix}*"):
        with suppress(OSError):  # it is in use, or already gone
            if abandoned.lstat().st_uid == os.getuid():
                with (abandoned / _LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    clear(abandoned)
    folder, owner = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute(), os.getpid()
    try:
        with (folder / "locking").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.set_inheritable(lock.fileno(), True)  # a command may outlive the `run` around it
            (folder / "locking").rename(folder / _LOCK)  # other runs never see it unlocked
            yield folder
    finally:
        if os.getpid() == owner:  # not in a forked child that exits first
            remove(folder)
