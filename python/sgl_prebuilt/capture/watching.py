"""Finds out what a stretch of Python code reads, by watching it run."""

import os
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from sgl_prebuilt.capture import folders
from sgl_prebuilt.capture.reads import Reads, is_installed
from sgl_prebuilt.capture.values import is_idle

_GETTING_A_VARIABLE = type(os.environ).__getitem__.__code__
#: What all watches have seen. A memoised helper runs only under the first that needs it.
_so_far = Reads()


class Watch:
    """Notes what this thread's Python reads from now on. It slows that code severalfold."""

    #: Whether one has seen a file of the program's being read, which has no name to compare it by.
    saw_data = False

    def __init__(self, *running: FrameType) -> None:
        """`running` are frames that count too, though they have already begun."""
        self._reads, self._outer = Reads(), sys.getprofile()
        #: By identity. Each is kept, so that no other takes its address.
        self._seen: dict[int, CodeType] = {}
        for frame in running:
            self._note(frame, "call", None)
        _listen()
        sys.setprofile(self._note)

    def stop(self) -> Reads | None:
        """None if what was read cannot be compared."""
        if sys.getprofile() == self._note:
            sys.setprofile(self._outer if callable(self._outer) else None)  # cProfile's is not
        self._reads.add_package()
        for name, table in vars(self._reads).items():
            getattr(_so_far, name).update(table)
        return None if Watch.saw_data else Reads.from_bytes(_so_far.to_bytes())

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        if (code := frame.f_code) is _GETTING_A_VARIABLE:
            if isinstance(name := frame.f_locals["key"], str) and _is_asked_for(name, frame):
                self._reads.add_variable(name)
        elif id(code) not in self._seen:
            self._seen[id(code)] = code
            self._reads.add_code(code, str(frame.f_globals.get("__name__")))


def _is_asked_for(name: str, frame: FrameType) -> bool:
    """By name, as opposed to with all the others."""
    caller = frame.f_back.f_code.co_name if frame.f_back else ""
    return caller not in ("__iter__", "copy") and not is_idle(name)


@cache
def _listen() -> None:
    sys.addaudithook(_note_file)


def _note_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not isinstance(getattr(sys.getprofile(), "__self__", None), Watch):
        return
    name, _, flags = arguments
    if isinstance(name, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return
    file = Path(os.fsdecode(name)).absolute()
    is_code = file.suffix in (".py", ".pyc", ".so") or folders.PREFIX in str(file)
    is_the_machines = file.parts[1:2] in (("proc",), ("sys",), ("dev",), ("etc",))
    if not (is_code or is_the_machines) and file.is_file() and not is_installed(file.parent):
        Watch.saw_data = True
