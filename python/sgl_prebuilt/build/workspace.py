"""A build's temporary folder. However the build ends, it is removed and compilers are stopped.

A process cannot tidy up after its own SIGKILL, so this file also runs as a small watcher that
outlives the build. If the watcher is killed too, the next build does its work.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "sgl-prebuilt-build-"


@contextmanager
def workspace() -> Iterator[Path]:
    """Inside this block, the folder is TMPDIR for this process and all that it starts."""
    from sgl_prebuilt._shared.temporary import held_folder  # which the watcher cannot import

    with ExitStack() as stack:
        folder = stack.enter_context(held_folder(_PREFIX, Path(tempfile.gettempdir()), _clear))
        # In a session of its own, so that a signal to the build's whole group spares it.
        watcher = [sys.executable, "-I", "-S", __file__, str(folder)]
        stack.enter_context(
            subprocess.Popen(watcher, stdin=subprocess.PIPE, start_new_session=True)
        )
        stack.callback(_set_temporary_folder, tempfile.tempdir, os.environ.get("TMPDIR"))
        _set_temporary_folder(str(folder), str(folder))
        yield folder


def _set_temporary_folder(own: str | None, inherited: str | None) -> None:
    tempfile.tempdir = own
    os.environ.pop("TMPDIR", None)
    if inherited is not None:
        os.environ["TMPDIR"] = inherited


def _clear(folder: Path) -> None:
    killed: set[int] = set()
    while running := _descendants(folder) - killed:  # one may have started another meanwhile
        for process in running:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        killed |= running
    shutil.rmtree(folder, ignore_errors=True)


def _descendants(folder: Path) -> set[int]:
    """What the build started: the processes whose TMPDIR is its folder, or lies in it."""
    mark, found = b"\0TMPDIR=" + bytes(folder), set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # someone else's, or already gone
            if mark in b"\0" + (process / "environ").read_bytes():
                found.add(int(process.name))
    return found


if __name__ == "__main__":
    sys.stdin.read()  # returns when the build closes the pipe, or dies
    _clear(Path(sys.argv[1]))
