"""Runs at the start of each Python that has SGLPREBUILT set, and only lays triggers.

Capture starts at the first sign of compiling: the import of a library that compiles, a search for
a compiler, or the start of another program. Until then nothing is read, written or changed.
"""

from __future__ import annotations

import os
import sys
from _thread import RLock
from importlib import import_module

from sgl_prebuilt._shared.import_hook import after_import, before_import
from sgl_prebuilt.capture import variables
from sgl_prebuilt.capture.libraries import ADAPTERS, COMPILER_WORDS, HARMLESS, LIBRARIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_STARTERS = ("system", "execv", "execve", "execvp", "execvpe", "posix_spawn", "posix_spawnp")
_is_armed = _is_firing = _has_fired = False
_lock = RLock()
#: A program may clear or replace its environment before it compiles.
_at_start: dict[str, str] = {}


def arm() -> None:
    global _is_armed
    try:
        if _is_armed or variables.mode() == variables.OFF:
            return
    except ValueError as error:  # a misspelt "strict" must not pass for "off"
        os.write(2, os.fsencode(f"sgl-prebuilt: error: {error}\n"))
        os._exit(2)
    _is_armed = True
    _at_start.update(
        {name: os.environ[name] for name in os.environ if name.startswith("SGLPREBUILT")}
    )
    _at_start[variables.SWITCH] = variables.mode()
    if folder := os.environ.get(variables.FOLDER):
        try:  # noqa: SIM105 (contextlib is slow to import)
            variables.hold(f"{folder}/{variables.MARKER}")
        except OSError:
            pass  # this process makes a folder of its own, if it needs one
    variables.list_own_files()
    for library in {*LIBRARIES, *ADAPTERS.values()} - {"subprocess"}:
        before_import(library, _fire)
    for name in _STARTERS:
        _lay(os, name, _may_compile)
    after_import("shutil", lambda: _lay(sys.modules["shutil"], "which", _names_a_compiler))
    after_import("subprocess", _lay_in_popen)


def disarm() -> None:
    """For this package's own commands, which run compilers for their own ends."""
    global _has_fired
    _has_fired = True


def _fire() -> bool:
    """False if capture is being started further up this thread's stack."""
    global _is_firing, _has_fired
    with _lock:
        if not _has_fired and not _is_firing:
            _is_firing = True
            os.environ.update({k: v for k, v in _at_start.items() if not os.environ.get(k)})
            if os.environ[variables.SWITCH].lower() != variables.STRICT:
                os.environ[variables.SWITCH] = _at_start[variables.SWITCH]
            try:
                import_module("sgl_prebuilt.capture.activation").activate()
            finally:
                _has_fired = True
    return _has_fired


def _lay(owner: Any, name: str, is_a_sign: Callable[..., bool]) -> None:
    original = getattr(owner, name)

    def trigger(*args: Any, **kwargs: Any) -> Any:
        if not _has_fired and is_a_sign(*args, **kwargs) and _fire():
            return getattr(owner, name)(*args, **kwargs)  # which an adapter may have patched by now
        return original(*args, **kwargs)

    vars(trigger)["__wrapped__"] = original
    trigger.__name__, trigger.__doc__ = original.__name__, original.__doc__
    trigger.__module__, trigger.__qualname__ = owner.__name__, name  # so that it can be pickled
    setattr(owner, name, trigger)


def _lay_in_popen() -> None:
    def may_compile(process: object, args: object = "", *_: object, **__: object) -> bool:
        return _may_compile(args[0] if isinstance(args, list | tuple) and args else args)

    _lay(sys.modules["subprocess"].Popen, "__init__", may_compile)


def _may_compile(program: object = "", *_: object, **__: object) -> bool:
    """Another Python is no sign, since it boots by itself."""
    text = str(program)
    for separator in ("|", "&&", "\n", "$(", "`", "& "):
        text = text.replace(separator, ";")
    starts = (command.split()[0] for command in text.split(";") if command.strip())
    return str(program) != sys.executable and not (
        text and all(start.rpartition("/")[2] in HARMLESS for start in starts)
    )


def _names_a_compiler(cmd: object = "", *_: object, **__: object) -> bool:
    return any(map(str(cmd).rpartition("/")[2].__contains__, COMPILER_WORDS))
