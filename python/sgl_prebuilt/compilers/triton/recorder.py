"""Notes each specialisation that this process launches through Triton, and each tuning's result."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import triton

from sgl_prebuilt.capture import events
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.keeper import Keeper
from sgl_prebuilt.capture.patches import Maker, Patch, around
from sgl_prebuilt.compilers.triton.origins import OriginFinder
from sgl_prebuilt.compilers.triton.ranking import handicapped
from sgl_prebuilt.compilers.triton.replaying import Call
from sgl_prebuilt.compilers.triton.retiming import fastest
from sgl_prebuilt.compilers.triton.specialiser import Specialiser, current_capability
from sgl_prebuilt.compilers.triton.tuning import AUTOTUNER, Tuning, tuning_key
from sgl_prebuilt.pack.manifest import TunedChoice
from sgl_prebuilt.recording.collected import journal_in
from sgl_prebuilt.recording.kernels.section import RecordedFunction, TritonSection
from sgl_prebuilt.recording.lockfile import read_if_any
from sgl_prebuilt.recording.sections import KERNELS

#: Each fills 256 MB, so together they keep an H100 busy for most of a millisecond.
_CLEARINGS = 8


class _ThreadState(threading.local):
    #: While an autotuner tries configs, most of which the program will never launch.
    timing = False
    #: Those of the kernel that is being timed.
    registers = 0
    last_variant = ""


@dataclass
class _Sighting:
    variant: str
    #: The integers of its first launch, with None for each that has since had another value.
    integers: list[int | None]

    def differs(self, integers: list[int]) -> bool:
        """Whether an integer has a second value for the first time."""
        before = self.integers
        self.integers = [a if a == b else None for a, b in zip(before, integers, strict=False)]
        return self.integers != before


class Recorder:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        #: This process's choices, by the name of the kernel's source.
        self._chosen: dict[str, list[TunedChoice]] = defaultdict(list)
        self._origins = OriginFinder(keeper.journal.output)
        self._thread = _ThreadState()
        self._seen: dict[tuple[object, ...], _Sighting] = {}
        self._libraries: set[str] = set()
        #: For each autotuner, by key: the configs of tunings whose result has not been launched.
        self._tunings: dict[Any, dict[str, tuple[Any, dict[str, Any], str]]] = {}
        #: For each autotuner, the times of its latest tuning, by the `id` of the config.
        self._timings: dict[Any, dict[int, float]] = defaultdict(dict)

    def observe(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: Any = None
    ) -> None:
        """Notes a launch, if it is of a new variant, or shows that an integer varies."""
        if self._thread.timing:
            self._thread.registers = getattr(compiled, "n_regs", 0)
            return
        values = (*args, *(value for name, value in kwargs.items() if name != "grid"))
        # To Triton's cache 1, 1.0 and True are one constant; playback tells them apart.
        key, integers = (compiled, *map(type, values)), _integers(values)
        sighting = self._seen.get(key) if compiled is not None else None
        if sighting is None or sighting.differs(integers):
            sighting = self._seen[key] = sighting or _Sighting("", list(integers))
            given = dict(zip(function.arg_names, args, strict=False)) | kwargs
            given = {name: v for name, v in given.items() if name not in ("grid", "warmup")}
            with _sparing_the_program(function):
                sighting.variant = self._note_launch(function, given, getattr(compiled, "name", ""))
        self._thread.last_variant = sighting.variant

    @property
    def awaits_launch(self) -> bool:
        """Whether a tuning has ended, and the launch of its winner is still to be noted."""
        return any(self._tunings.values()) and not self._thread.timing

    def bench(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_timing, self._thread.timing = self._thread.timing, True
        self._thread.registers = 0
        try:
            times = original(tuner, *args, **kwargs)
        finally:
            self._thread.timing = was_timing
        with suppress(TypeError, ValueError, LookupError):  # a program's own timer returns anything
            median, config = float(times[0]), kwargs["config"]
            if math.isfinite(median):
                self._timings[tuner][id(config)] = float(f"{median:.3g}")
                return [handicapped(t, config.num_warps, self._thread.registers) for t in times]
        return times

    def clear_cache(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Triton's timer does this before each launch, and the host must queue that meanwhile.

        A busy host is too slow for one clearing. The GPU's wait would then count as the config's.
        """
        for _ in range(_CLEARINGS if self._thread.timing else 1):
            original(*args, **kwargs)

    def choose(self, tuning: Tuning) -> Any:
        """Keeps an earlier choice, since only that one is recorded for its launches."""
        with _sparing_the_program(tuning.function):
            kernel = self._earlier.get(source := Specialiser(tuning.function).source)
            choices = [*self._chosen[source], *(kernel.choices if kernel else ())]
            key, config = tuning.reusable(c for c in choices if c.gpu == current_capability())
            self._timings[tuning.tuner].clear()
            waiting = self._tunings.setdefault(tuning.tuner, {})
            waiting[tuning.key] = tuning.function, tuning.texts, key
            return config
        return None

    def choose_again(self, tuning: Tuning, call: Call) -> Any:
        """For other sizes under a key that has been tuned."""
        config = self.choose(tuning)
        if config is None:
            with _sparing_the_program(tuning.function):
                config = fastest(tuning, call)
        if config is None:
            self._tunings.get(tuning.tuner, {}).pop(tuning.key, None)
        return config

    def tune(self, original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(tuner, *args, **kwargs)
        if (waiting := self._tunings.get(tuner)) and not self._thread.timing:
            key = tuning_key(tuner, dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
            if key in waiting:
                function, texts, key = waiting.pop(key)
                with _sparing_the_program(function):
                    # Triton's cache on disk gives back a config that is equal, but not the same.
                    best = tuner.best_config
                    same = [text for text, config in texts.items() if config is best]
                    text = (same or [text for text, config in texts.items() if config == best])[0]
                    timed, variant = self._timings[tuner], self._thread.last_variant
                    timings = tuple((t, timed[id(c)]) for t, c in texts.items() if id(c) in timed)
                    choice = TunedChoice(key, text, current_capability(), variant, timings)
                    self._chosen[(specialiser := Specialiser(function)).source].append(choice)
                    self._save(_note(specialiser, {}, choices=[choice]))
        return result

    @cached_property
    def _earlier(self) -> dict[str, RecordedFunction]:
        section = read_if_any(self._keeper.journal.output, only=KERNELS).get(KERNELS)
        return section.kernels if isinstance(section, TritonSection) else {}

    def _note_launch(self, function: Any, given: dict[str, Any], symbol: str) -> str:
        """Returns the variant's name."""
        specialiser = Specialiser(function)
        launch, files, libraries = specialiser.specialise(given)
        if new := {name: data for name, data in libraries.items() if name not in self._libraries}:
            self._libraries.update(new)
            self._save(TritonSection(triton.__version__, libraries=new))
        symbol = "" if symbol == specialiser.name else symbol
        launch = replace(launch, gpus=(current_capability(),), symbol=symbol)
        if not broker.recording:  # in production, an integer may be a user's
            launch = replace(launch, samples={})
        note = _note(specialiser, files, variants={launch.name: launch})
        with _sparing_the_program(f"the origin of {function}"):
            note.provenance = self._origins.find(function, specialiser.source, given)
        self._save(note)
        return launch.name

    def _save(self, note: TritonSection) -> None:
        self._keeper.save({KERNELS: note})


def _integers(values: tuple[Any, ...]) -> list[int]:
    nested = [n for value in values if isinstance(value, tuple) for n in _integers(value)]
    return [value for value in values if type(value) is int] + nested


def _note(specialiser: Specialiser, files: dict[str, list[str]], **seen: Any) -> TritonSection:
    kernel = RecordedFunction(specialiser.name, specialiser.module, [current_capability()], **seen)
    return TritonSection(
        triton.__version__, {specialiser.source: kernel}, specialiser.files | files
    )


@contextmanager
def _sparing_the_program(function: Any) -> Iterator[None]:
    """A program is not to fail for being watched."""
    try:
        yield
    except Exception as error:
        events.warn(f"could not record {function}: {error!r}")


@cache
def recorder() -> Recorder:
    return Recorder(broker.keeper or Keeper(journal_in(broker.context.misses)))


def _noting(step: Callable[..., Any]) -> Maker:
    return around(lambda original, /, *args, **kwargs: step(recorder(), original, *args, **kwargs))


#: Playback notes the launches, and passes tunings to `Recorder.choose`.
PATCHES = [
    Patch(module, name, _noting(step), when=lambda: broker.notes_launches)
    for module, name, step in (
        (AUTOTUNER, "Autotuner.run", Recorder.tune),
        (AUTOTUNER, "Autotuner._bench", Recorder.bench),
        ("triton.backends.nvidia.driver", "CudaDriver.clear_cache", Recorder.clear_cache),
    )
]
