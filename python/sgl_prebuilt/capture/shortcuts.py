"""Records and finds shortcuts: results that only save a library the time of tracing.

Without one the library traces, and what it then compiles is served or is a miss by itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.pack.artifacts import MACHINE
from sgl_prebuilt.recording.artifacts import traced
from sgl_prebuilt.recording.artifacts.shipped import Shipped

Further = Callable[[Shipped], list[str]]


def find(request: Request, further: Further = lambda _: []) -> Shipped | None:
    """The one for which nothing has changed. `further` names more that has."""
    return next((f for f in broker.find(request) if not any(changes(f)) and not further(f)), None)


def changes(found: Shipped) -> Iterator[str]:
    return Reads.from_bytes(found.read(traced.FILE)).changes()


def keep(
    request: Request,
    files: Mapping[str, bytes],
    read: Reads,
    facts: Mapping[str, str] | None = None,
    parents: Sequence[str] = (),
) -> None:
    """It takes the place of an earlier one with its key. `facts` are stored in place of its own."""
    assert broker.keeper
    data = read.located(broker.keeper.journal.output.parent).to_bytes()
    inputs = dict(request.facts if facts is None else facts)
    inputs[MACHINE] = opaque(data + repr(inputs).encode())
    made = request.made({**files, traced.FILE: data}, inputs=inputs, slot=request.key)
    broker.keep(made, request.kind, parents)
