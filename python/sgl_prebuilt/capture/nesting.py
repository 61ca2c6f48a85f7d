"""Which compilation another one is a part of, as a Triton kernel is a part of its graph."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.patches import Patch, around

#: Tells a stand-in, in a process of its own, of its parent.
VARIABLE = "SGLPREBUILT_PARENT"


@dataclass(frozen=True)
class Parent:
    """A context manager, inside which it is the thread's current one."""

    #: Those that `--allow` knows it and its ancestors by. Its own name is the first.
    names: Sequence[str]
    #: What is recorded from the same origin inside it is stored as a part of this key.
    origin: str = ""
    key: str = ""
    #: It is compiled after a miss that was reported or allowed, so its children need no other.
    missed: bool = False
    #: It is served unless one of its parts is a miss, which is then reported as this.
    doubt: Miss | None = None
    #: The kinds of request that are mere steps of it, and are not recorded by themselves.
    absorbs: Sequence[str] = ()

    def nested(self) -> "Parent":
        """With what it inherits from the current one."""
        if not (outer := current()):
            return self
        return replace(
            self,
            names=(*self.names, *outer.names),
            missed=self.missed or outer.missed,
            absorbs=(*self.absorbs, *outer.absorbs),
        )

    def __enter__(self) -> None:
        _thread.parents.append(self)

    def __exit__(self, *_: object) -> None:
        del _thread.parents[-1:]

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def inherited(cls) -> "Parent":
        fields = json.loads(os.environ.get(VARIABLE, '{"names": []}'))
        if doubt := fields.get("doubt"):
            fields["doubt"] = Miss(**doubt | {"reason": Reason(doubt["reason"])})
        return cls(**fields)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.parents: list[Parent] = []


_thread = _Thread()
os.register_at_fork(after_in_child=lambda: _thread.parents.clear())


def current() -> Parent | None:
    return _thread.parents[-1] if _thread.parents else None


def origin_or(own: str) -> str:
    """For what is a part of whatever asks for it, as a C++ kernel is of its graph."""
    return parent.origin if (parent := current()) and parent.key else own


def absorbed(kind: str) -> bool:
    return bool((parent := current()) and kind in parent.absorbs)


def in_pool(module: str, pool: str) -> Patch:
    """Passes the parent on with each job that a compiler gives to such a pool of workers."""

    def submit(original: Callable[..., Any], self: Any, job: Any, /, *args: Any, **kw: Any) -> Any:
        parent = current()
        return original(self, partial(_within, parent, job) if parent else job, *args, **kw)

    return Patch(module, f"{pool}.submit", around(submit))


def _within(parent: Parent, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with parent:
        return job(*args, **kwargs)
