"""Starts the command of `record` or `run` with capture switched on."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt._shared.settings import respelled
from sgl_prebuilt.capture import activation, adapters, events, folders, processes, supervisor
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.context import Context
from sgl_prebuilt.capture.libraries import EARLY_ADAPTERS
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.unseen import Watcher
from sgl_prebuilt.errors import UnsupportedError

_STARTUP = Path(__file__).with_name("startup")
#: Helpers such as multiprocessing's resource tracker end just after the command.
_GRACE = (0, 0.02, 0.05, 0.15)


class Ended(NamedTuple):
    #: Negative for a signal.
    status: int
    events: list[events.Event]


def run_command(command: Sequence[str], context: Context) -> Ended:
    """This process becomes the command, if nothing is left to do when that ends."""
    context = replace(context, counted=context.counted or context.strict or bool(context.journal))
    outer = Context.of_the_outer_command() if context.serving else None
    context = context.within(outer) if outer else context
    start = events.read(context.events)[1]
    path = os.pathsep.join([str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {**respelled(_as_given()), **activation.prepare(context, command), "PYTHONPATH": path}
    folder = broker.context.folder
    if not folder and os.getpid() != 1:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would it
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], list(command), env)
    watcher = Watcher(folder) if folder and context.counted else None
    status = supervisor.supervise(command, env, lambda: _report_unseen(watcher))
    for name in EARLY_ADAPTERS if folder else ():
        adapters.adapter_named(name).finished()
    ended = Ended(status, events.read(broker.context.events, start)[0])
    for pause in _GRACE if folder else ():
        time.sleep(pause)
        if folders.leave(folder):
            break
    return ended


def _as_given() -> dict[str, str]:
    """This environment, without the LC_CTYPE that Python sets for itself in the C locale."""
    env = dict(os.environ)
    if given := processes.read(processes.own_pid() or 0, "environ"):
        env.pop("LC_CTYPE", None)
        pairs = (entry.partition("=") for entry in map(os.fsdecode, given.split(b"\0")))
        env |= {name: value for name, _, value in pairs if name == "LC_CTYPE"}
    return env


def _report_unseen(watcher: Watcher | None) -> None:
    for found in watcher.look() if watcher else ():
        miss = Miss(Reason.UNSEEN, [found.cause])
        if found.compiles and broker.context.serving:
            with suppress(UnsupportedError):
                aliases = found.program, "gcc", "g++", "cc", "c++", "nvcc"
                names = aliases if found.command == found.program else aliases[:1]
                broker.miss(Request("process", found.command, aliases=names), miss)
        else:
            print(f"sgl-prebuilt: warning: {miss.text(found.command)}", file=sys.stderr)
