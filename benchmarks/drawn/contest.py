"""Checks and times an op and its peers on the same inputs."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from benchmarks.common.timing import copies_past_l2, device_us, synchronize

OURS = "ours"
#: It gets the number of a copy of the inputs. The copies keep each other out of the cache.
Entrant = Callable[[int], Tensor]
#: By name, what prepares each one. A peer may raise, if it is absent or refuses the shape.
Entrants = dict[str, Callable[[], Entrant]]
#: Of the error's norm, relative to the result's.
_TOLERANCE = 0.02


class Contest(NamedTuple):
    entrants: Entrants
    copies: int
    #: The result for the first copy.
    expected: Tensor
    #: The least that must be done, and moved through the GPU's memory.
    operations: int
    size: int
    is_fp8: bool = False
    #: Peers that do only a part of the work, so that their results are not checked.
    partial_peers: tuple[str, ...] = ()


class Shape(Protocol):
    def contest(self, device: str) -> Contest: ...


def copies_of(size: int, device: str) -> int:
    """One is enough for what the cache cannot hold."""
    return 1 if device == "cpu" or size > 2**28 else copies_past_l2(size)


def checked(contest: Contest) -> tuple[dict[str, Entrant], dict[str, str]]:
    """Those that give the right result, and why each other peer is out."""
    entrants, absent = {}, {}
    for name, prepare in contest.entrants.items():
        try:
            result = (entrant := prepare())(0)
            if name not in contest.partial_peers:
                _require_close(result, contest.expected)
        except Exception as error:
            if name == OURS:
                raise
            absent[name] = f"{error!r:.200}"
        else:
            entrants[name] = entrant
    return entrants, absent


def microseconds(entrant: Entrant, copies: int, least: float) -> float:
    """`least` is a bound on the time. Long calls draw enough power to lower the clock.

    So they are made less often, and each entrant starts after the same rest.
    """
    synchronize()
    time.sleep(min(least / 2000, 0.1))
    launches = copies * max(1, min(20, round(1000 / least)) // copies)
    return device_us([partial(entrant, copy) for copy in range(copies)], launches, repeats=5)


def _require_close(result: Tensor, expected: Tensor) -> None:
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error < _TOLERANCE:
        raise RuntimeError(f"its result has a relative error of {error:.3g}")
