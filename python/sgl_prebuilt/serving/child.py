"""The first thing that each child process of the server runs, before its slow imports."""

import ctypes
import os
import runpy
import signal
import threading
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_BEAT_SECONDS = 0.5


def run(module: str, heartbeat: int) -> None:
    # The kernel will kill this process when its parent dies, even if it is stopped or stuck.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if heartbeat >= 0:
        threading.Thread(target=_beat, args=(heartbeat,), daemon=True).start()
    runpy.run_module(module, run_name="__main__")


def _beat(descriptor: int) -> None:
    with suppress(BrokenPipeError):
        while True:
            os.write(descriptor, b".")
            time.sleep(_BEAT_SECONDS)
    os._exit(1)  # the parent died before the prctl call above
