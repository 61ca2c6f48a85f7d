"""Records the tactic that FlashInfer's autotuner chooses for each op and size, and serves it.

When served, the tuner runs as usual, but is told that the recorded tactic is by far the quickest,
and launches nothing. So it still saves its results, and shares them with other ranks.
"""

import json
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request, version_of
from sgl_prebuilt.capture.values import opaque, outline

KIND, _ORIGIN, _MODULE = "flashinfer", "FlashInfer", "flashinfer.autotuner"
_FILE = "tactic.json"
_QUICK_MS, _SLOW_MS = 1.0, 1000.0
_WOULD_TUNE = Miss(Reason.NOT_RECORDED, lead="would be tuned")


@dataclass
class _Question:
    request: Request
    runners: list[Any]
    #: Asks the tuner for its present answer.
    search: Callable[[], Any]
    #: The recorded runner's number and tactic.
    recorded: list[Any] | None

    def answer(self) -> list[Any] | None:
        is_known, runner, tactic, *_ = self.search()
        return [runner, _plain(tactic)] if is_known else None


class _Tuning(threading.local):
    def __init__(self) -> None:
        #: For each call of `choose_one` that is under way, its questions so far.
        self.calls: list[list[_Question]] = []


_tuning, _asked = _Tuning(), set[str]()


def _choose(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if not tuner.is_tuning_mode:
        return original(tuner, *args, **kwargs)
    _tuning.calls.append([])
    try:
        result = original(tuner, *args, **kwargs)
    finally:
        questions = _tuning.calls.pop()
    for question in questions:
        request, answer = question.request, question.answer()
        if question.recorded and answer == question.recorded:
            broker.hit(request)
        elif question.recorded:
            broker.miss(request, Miss(Reason.CHANGED, ["its recorded tactic is not on offer"]))
        elif answer:
            broker.keep(request.made({_FILE: json.dumps(answer).encode()}), KIND)
    return result


def _search(
    original: Callable[..., Any],
    tuner: Any,
    custom_op: str,
    runners: list[Any],
    input_shapes: Any,
    tuning_config: Any,
    inputs: Any = None,
    **kwargs: Any,
) -> Any:
    search = partial(
        original, tuner, custom_op, runners, input_shapes, tuning_config, inputs, **kwargs
    )
    if not _tuning.calls:
        return search()
    sizes = tuner._find_nearest_profile(input_shapes, tuning_config)
    request = _request(custom_op, runners, sizes, inputs)
    recorded = next((json.loads(found.read(_FILE)) for found in broker.find(request)), None)
    is_first = request.key not in _asked
    _asked.add(request.key)
    # The user's own cache may have another answer than the recording.
    result = (False, 0, -1, None) if recorded and is_first else search()
    if is_first or not result[0]:
        _tuning.calls[-1].append(_Question(request, runners, search, recorded))
    return result


def _prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The tuner does this only if it is about to time. Later, it would swallow an error."""
    if (question := _current()) and not question.recorded:
        broker.miss(question.request, _WOULD_TUNE)
    return original(*args, **kwargs)


def _time(
    original: Callable[..., float],
    tuner: Any,
    runner: Any,
    inputs: Any,
    tactic: Any,
    *args: Any,
    **kwargs: Any,
) -> float:
    if not (question := _current()) or not question.recorded:
        return original(tuner, runner, inputs, tactic, *args, **kwargs)
    number, best = question.recorded
    return _QUICK_MS if question.runners[number] is runner and _plain(tactic) == best else _SLOW_MS


def _current() -> _Question | None:
    return _tuning.calls[-1][-1] if _tuning.calls and _tuning.calls[-1] else None


def _request(op: str, runners: list[Any], sizes: Any, inputs: Any) -> Request:
    extras = [runner.get_cache_key_extras(inputs) for runner in runners] if inputs else []
    cuda = sys.modules["torch"].cuda
    facts = {
        "the sizes": str([list(shape) for shape in sizes]),
        "the types": opaque(repr([getattr(tensor, "dtype", None) for tensor in inputs or ()])),
        "the runners": opaque(outline((*runners, *extras), depth=1)),
        "the GPU": cuda.get_device_name() if cuda.is_available() else "none",
    }
    packages = {"flashinfer-python": version_of("flashinfer-python", "flashinfer")}
    return Request(KIND, op, _ORIGIN, facts, packages, ["flashinfer"], nature="an op of FlashInfer")


def _plain(tactic: Any) -> Any:
    """As JSON gives it back. It may be an array of tvm-ffi's."""
    if isinstance(tactic, Iterable) and not isinstance(tactic, str | bytes | dict):
        return list(map(_plain, tactic))
    return tactic if tactic is None or isinstance(tactic, int | float | str) else outline(tactic, 2)


_SEARCHED = "custom_op", "runners", "input_shapes", "tuning_config", "inputs"
ADAPTER = Adapter(
    Request(KIND, "FlashInfer's autotuner", _ORIGIN, aliases=["flashinfer"]),
    lambda: [
        Patch(_MODULE, "AutoTuner.choose_one", around(_choose)),
        Patch(_MODULE, "AutoTuner.search_cache", around(_search), _SEARCHED),
        Patch(_MODULE, "AutoTuner._prepare_input_tensors", around(_prepare)),
        Patch(_MODULE, "AutoTuner._profile_single_kernel", around(_time), ["runner", "tactic"]),
        Patch(_MODULE, "AutoTuner._find_nearest_profile"),
    ],
    entrance=Patch(_MODULE, "AutoTuner._profile_single_kernel"),
)
