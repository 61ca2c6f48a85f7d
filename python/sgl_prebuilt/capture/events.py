"""A run's outcomes: one file, to which each of its processes appends a line for each."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

SUMMARY_FORMAT = 1
Outcome = Literal["hit", "miss", "allowed"]


class Event(NamedTuple):
    outcome: Outcome
    reason: str
    kind: str
    name: str
    text: str = ""
    #: If the process that met it cannot tell the user: the one that is to, and its child above it.
    relay: Sequence[int] = ()


def append(path: str, event: Event) -> bool:
    """False if there is no such file, or this user cannot reach it."""
    with suppress(OSError):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(b"\n" + json.dumps(event).encode() + b"\n")  # whatever a full disk left
        return True
    return False


def read(path: str, start: int = 0) -> tuple[list[Event], int]:
    """Those from an offset on, and the offset after them."""
    data = b""
    with suppress(OSError), Path(path).open("rb") as file:
        file.seek(start)
        data = file.read()
    whole, found = data[: data.rfind(b"\n") + 1], []
    for line in whole.splitlines():
        with suppress(ValueError, TypeError):
            found.append(Event(*json.loads(line)))
    return found, start + len(whole)


def summary(events: Sequence[Event]) -> dict[str, Any]:
    """As `run --summary-json` writes it (guides/production.md)."""
    totals = Counter(event.outcome for event in events)
    counts = Counter((event.outcome, event.reason, event.kind) for event in events)
    misses = Counter(event[:5] for event in events if event.outcome != "hit")
    return {
        "format": SUMMARY_FORMAT,
        "totals": {outcome: totals[outcome] for outcome in ("hit", "miss", "allowed")},
        "counts": [_named(fields, count) for fields, count in sorted(counts.items())],
        "misses": [_named(fields, count) for fields, count in misses.items()],
    }


def _named(fields: Sequence[Any], count: int) -> dict[str, Any]:
    return {**dict(zip(Event._fields, fields, strict=False)), "count": count}


def warn(text: str) -> None:
    """How anything that runs inside a program tells its user."""
    warnings.warn(f"sgl-prebuilt: {text}", RuntimeWarning, stacklevel=1)
