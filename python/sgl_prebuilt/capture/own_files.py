"""For `freeze`: lists the files that a process runs, reads or writes, apart from installed ones."""

import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

RUN, READ, WRITTEN = "run", "read", "written"
_NOT_OWN = "/proc/", "/sys/", "/dev/", "/etc/", f"{Path(__file__).parent.parent}/"
_seen: set[tuple[str, str]] = set()


@cache
def listen(log: str) -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            use, name = WRITTEN if arguments[2] & (os.O_WRONLY | os.O_RDWR) else READ, arguments[0]
        elif event == "exec":
            use, name = RUN, getattr(arguments[0], "co_filename", None)
        elif event in ("import", "ctypes.dlopen"):  # which has a file only for compiled code
            use, name = RUN, arguments[event == "import"]
        else:
            return
        with suppress(OSError, TypeError):
            _write(log, use, os.path.abspath(os.fsdecode(name)))  # noqa: PTH100 (it runs often)

    sys.addaudithook(note)


def _write(log: str, use: str, path: str) -> None:
    is_installed = "-packages/" in path or path.startswith(f"{os.path.dirname(os.__file__)}/")  # noqa: PTH120
    if (use, path) in _seen or path == log or is_installed or path.startswith(_NOT_OWN):
        return
    _seen.add((use, path))
    with open(log, "ab", buffering=0) as file:  # noqa: PTH123
        file.write(json.dumps([use, path]).encode() + b"\n")


def read(log: Path) -> dict[str, set[Path]]:
    found: dict[str, set[Path]] = {RUN: set(), READ: set(), WRITTEN: set()}
    for use, path in map(json.loads, log.read_bytes().splitlines()):
        found[use].add(Path(path))
    return found
