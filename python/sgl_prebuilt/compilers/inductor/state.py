"""What Inductor is doing in this thread, for the hooks further down its stack."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss
from sgl_prebuilt.capture.requests import Request

KIND, ORIGIN = "inductor", "Inductor"
#: The name by which `--allow` lets graphs, their kernels and their tuning through together.
EVERYTHING = "torch.compile"
SUBJECT = Request(KIND, EVERYTHING, ORIGIN, aliases=["triton_"])
TESTED = {"torch": ((2, 10), (2, 16))}


def is_in_use() -> bool:
    """Until a graph is recorded or served, the program keeps Inductor's settings and its cache."""
    return broker.is_in_use(KIND)


class _State(threading.local):
    #: A graph is being compiled. Kernels that run now are candidates that are being timed.
    compiling = False
    #: Its final kernels are being launched, as `autotune_at_compile_time` asks.
    tuning = False
    #: While a recorded graph's code is generated again, the one that its kernels were made with.
    backend_hash = ""
    #: A recorded graph's kernels are being loaded.
    loading = False
    #: The program is saving a compiled graph to a folder of its own, or loading it from there.
    in_own_folder = False
    #: A package that fingerprints do not look into, and the facts that stand for it in a key.
    trusted = ""
    trusted_facts: Mapping[str, str] = {}
    #: What `FxGraphCache.prepare_key` last returned, until that graph is loaded or compiled.
    lookup: Any = None
    #: What Dynamo is tracing, if `traces` watches it, and how its sizes differ from the recorded.
    tracing: Any = None
    size_miss: Miss | None = None
    #: The name of the graph that is being loaded, while Dynamo does not trace.
    graph_name = ""
    #: Inductor is compiling a whole function, and not one of its graphs by itself.
    in_function = False


state = _State()


@contextmanager
def during(**fields: Any) -> Iterator[None]:
    before = {name: getattr(state, name) for name in fields}
    vars(state).update(fields)
    try:
        yield
    finally:
        vars(state).update(before)
