"""What Inductor is doing in this thread, for the hooks further down its stack."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ORIGIN = "Inductor"
#: The name by which `--allow` lets graphs, their kernels and their tuning through together.
EVERYTHING = "torch.compile"


class _State(threading.local):
    #: A graph is being compiled. Kernels that run now are candidates that are being timed.
    compiling = False
    #: A compiled graph is being looked up and loaded.
    loading = False
    #: The program is saving a compiled graph to a folder of its own, or loading it from there.
    in_own_folder = False
    #: What `FxGraphCache.prepare_key` last returned, until that graph is loaded or compiled.
    lookup: Any = None


state = _State()


@contextmanager
def during(phase: str) -> Iterator[None]:
    before = getattr(state, phase)
    setattr(state, phase, True)
    try:
        yield
    finally:
        setattr(state, phase, before)
