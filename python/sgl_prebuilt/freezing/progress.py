"""Tells the user which step `freeze` is at, and keeps the output of the commands that it runs."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from sgl_prebuilt._shared.messages import shorten

_HEARTBEAT = 30
_SHOWN_LINES = 25


class Progress:
    def __init__(self, verbose: bool) -> None:
        self._began = self._last = time.monotonic()
        #: Not beside the recording, since a server's log may quote its keys.
        self.log: IO[bytes] | None = None
        if not verbose:
            self.log = open(tempfile.mkstemp(".log", "freeze-")[1], "ab", 0)  # noqa: PTH123, SIM115
        self._step_start = 0

    def step(self, text: str) -> None:
        self._step_start = Path(self.log.name).stat().st_size if self.log else 0
        self.say(text)

    def say(self, text: str) -> None:
        self._last = time.monotonic()
        minutes, seconds = divmod(round(self._last - self._began), 60)
        print(shorten(f"[{minutes}:{seconds:02}] {text}"), file=sys.stderr, flush=True)

    def now_and_then(self, text: Callable[[], str]) -> None:
        if time.monotonic() - self._last > _HEARTBEAT:
            self.say(text())

    def output(self) -> str:
        """The end of what this step's command has printed, for an error."""
        if not self.log:
            return ""
        lines = Path(self.log.name).read_bytes()[self._step_start :].splitlines()[-_SHOWN_LINES:]
        shown = (f"  | {line.decode(errors='replace'):.200}" for line in lines)
        return "\n".join(["", *shown, f"All output is in {self.log.name}"])

    def discard_log(self) -> None:
        if self.log:
            self.log.close()
            Path(self.log.name).unlink()
