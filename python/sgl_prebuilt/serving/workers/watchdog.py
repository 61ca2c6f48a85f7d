"""Detects a worker that hangs, without mistaking a long step for a hang."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TICK_SECONDS = 1
#: A worker with no sign of life gets no new requests after the first, and is killed at the second.
SUSPECT_SECONDS, SILENCE_SECONDS = 5, 20


class Timeouts(NamedTuple):
    watchdog_timeout: int
    startup_timeout: int


class Watchdog:
    """Keeps two timers, since a long step and a stopped process both send no messages.

    `silent` is the time since the process last ran at all: it wrote to the heartbeat pipe, or used
    the CPU (a long call that holds the GIL stops the heartbeat). `stalled` is the time since its
    main loop last sent a message. Both count ticks and not clock time, so that suspending the front
    end does not make the workers look hung.
    """

    def __init__(self, pid: int, heartbeat: int, timeouts: Timeouts) -> None:
        os.set_blocking(heartbeat, False)
        self._pid, self._heartbeat, self._timeouts = pid, heartbeat, timeouts
        self._cpu_time = 0
        self.silent: float = 0
        self.stalled: float = 0

    def answered(self) -> None:
        self.silent = self.stalled = 0

    def tick(self, *, starting: bool) -> str | None:
        """Returns the reason to kill the worker, if there is one."""
        self.silent = (
            0 if self._has_beaten() or self._has_computed() else self.silent + TICK_SECONDS
        )
        self.stalled += TICK_SECONDS
        if self.silent >= SILENCE_SECONDS:
            return f"it gave no sign of life for {SILENCE_SECONDS} s"
        if starting and self.stalled > (limit := self._timeouts.startup_timeout):
            return f"it was not ready within the --startup-timeout of {limit} s"
        # One tick more, since the unanswered ping was sent one tick after the last message.
        if (
            not starting
            and self.stalled > (limit := self._timeouts.watchdog_timeout) + TICK_SECONDS
        ):
            return f"a step took longer than the --watchdog-timeout of {limit} s"
        return None

    def close(self) -> None:
        os.close(self._heartbeat)

    def _has_beaten(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self._heartbeat, 2**16))
        return False

    def _has_computed(self) -> bool:
        before = self._cpu_time
        with suppress(OSError):  # it has just ended
            # Fields 14 and 15 of proc_pid_stat(5). The name, in brackets, is field 2.
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            self._cpu_time = int(fields[11]) + int(fields[12])
        return self._cpu_time != before
