"""Runs a command, and merges what its processes recorded into a file."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sgl_prebuilt._locking import locked
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.activation import environment
from sgl_prebuilt.recording.lockfile import Recording


def record_command(command: Sequence[str], output: Path) -> tuple[int, list[Recording]]:
    """The command's exit status, and what it launched until it ended, however it did."""
    with tempfile.TemporaryDirectory(prefix="sgl-prebuilt-") as journals:
        earlier = str(output.absolute()) if _holds_data(output) else None
        with subprocess.Popen(
            command, env=environment(journals=journals, earlier=earlier)
        ) as child:
            # Servers are stopped in these ways, and their launches must still be saved.
            before = {
                signal.SIGINT: signal.signal(signal.SIGINT, _pass_on_unless_typed(child)),
                **{
                    number: signal.signal(number, lambda sent, _: child.send_signal(sent))
                    for number in (signal.SIGTERM, signal.SIGHUP)
                    if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
                },
            }
            status = child.wait()
        try:
            texts = [journal.read_bytes() for journal in sorted(Path(journals).iterdir())]
            # What follows the last newline is empty, or was cut short by a kill.
            notes = [lockfile.parse(line) for text in texts for line in text.split(b"\n")[:-1]]
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return (status if status >= 0 else 128 - status), notes


def check_output(path: Path) -> None:
    """Fails now, if it would after the run."""
    if _holds_data(path):
        lockfile.read(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise RecordingError(f"cannot write to {path.parent}")


def merge_into(path: Path, recordings: list[Recording]) -> Recording:
    with locked(path.parent):
        try:
            earlier = [lockfile.read(path)] if _holds_data(path) else []
            merged = lockfile.merge([*earlier, *recordings])
            lockfile.write(merged, path)
        except RecordingError as error:
            saved = [_set_aside(path, version, recordings) for version in _versions(recordings)]
            raise RecordingError(f"{error}. The new launches are in {', '.join(saved)}") from None
    return merged


def _versions(recordings: list[Recording]) -> set[str]:
    return {recording.triton for recording in recordings}


def _set_aside(path: Path, version: str, recordings: list[Recording]) -> str:
    descriptor, name = tempfile.mkstemp(path.suffix, f"{path.stem}-", path.parent)
    os.close(descriptor)
    lockfile.write(lockfile.merge(r for r in recordings if r.triton == version), Path(name))
    return name


def _holds_data(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _pass_on_unless_typed(child: "subprocess.Popen[bytes]") -> Callable[..., None]:
    def handle(*_: object) -> None:
        with suppress(OSError), Path("/dev/tty").open() as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # the terminal has sent the child its own Ctrl-C
        child.send_signal(signal.SIGINT)

    return handle
