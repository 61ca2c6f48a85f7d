"""A command that `freeze` has started, with all its processes: where they listen, and their end."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from sgl_prebuilt.capture import processes, variables

#: Of vLLM, SGLang and others. A port that no command names may be NCCL's, which HTTP would upset.
_USUAL_PORTS = {8000, 30000, 8080}
_LISTENING = "0A"
#: Seconds that its processes get to end by themselves.
_GRACE = 30


class Job:
    """It has a session of its own, so that all of it can be found and stopped."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | None
    ) -> None:
        self._mark = os.urandom(12).hex()
        self._process = subprocess.Popen(
            command,
            env={**env, variables.JOB: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=log or sys.stderr,
            stderr=log,
            start_new_session=True,
        )

    def wait(self, seconds: float) -> int | None:
        """Its exit status, if it ends within that time."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def address(self, port: int | None) -> tuple[str, int] | None:
        """Where one of its own processes listens: on `port`, or else on a likely one."""
        members = self._members()
        named = {
            int(value)
            for pid in members
            for value in _values_of(pid, "--port")
            if value.isdecimal()
        }
        own = set(_sockets_of(members))
        addresses = [address for inode, address in _listening() if inode in own]
        for wanted in [{port}] if port else [named, _USUAL_PORTS]:
            if found := [address for address in addresses if address[1] in wanted]:
                return found[0]
        return None

    def api_key(self) -> str:
        """The one that its own command line or vLLM's variable gives the server."""
        given = (value for pid in self._members() for value in _values_of(pid, "--api-key"))
        return next(given, os.environ.get("VLLM_API_KEY", ""))

    def stop(self) -> None:
        """Its first process is sgl-prebuilt's, which has yet to save what the others have left."""
        members = self._members()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        others = members - {self._process.pid}
        _signal({pid for pid in others if not self._is_in_group(pid)}, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while (others := set(filter(_is_running, others))) and time.monotonic() < deadline:
            time.sleep(0.05)
        _signal(others, signal.SIGKILL)
        self._process.wait()

    def _is_in_group(self, pid: int) -> bool:
        return processes.status(pid)[2:3] == [b"%d" % self._process.pid]

    def _members(self) -> set[int]:
        """Those of its session, its daemons, and their descendants."""
        known = {pid: fields for pid in processes.all_pids() if (fields := processes.status(pid))}
        found = {pid for pid, fields in known.items() if int(fields[3]) == self._process.pid}
        found |= {pid for pid in known if self._mark.encode() in processes.read(pid, "environ")}
        while new := {pid for pid, fields in known.items() if int(fields[1]) in found} - found:
            found |= new
        return found


def _is_running(pid: int) -> bool:
    return processes.status(pid)[:1] not in ([], [b"Z"])


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _values_of(pid: int, option: str) -> Iterator[str]:
    words = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == option:
            yield value if equals else following


def _sockets_of(pids: set[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    yield descriptor.readlink().name


def _listening() -> Iterator[tuple[str, tuple[str, int]]]:
    """Each socket as /proc/PID/fd names it, and the address that it is bound to."""
    for table in ("tcp", "tcp6"):
        for row in (
            processes.read(processes.own_pid() or 0, f"net/{table}").decode().splitlines()[1:]
        ):
            if (fields := row.split())[3] == _LISTENING:
                digits, _, port = fields[1].partition(":")
                words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
                host = ipaddress.ip_address(b"".join(w.to_bytes(4, sys.byteorder) for w in words))
                yield f"socket:[{fields[9]}]", (str(host), int(port, 16))
