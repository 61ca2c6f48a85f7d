"""Serves a program's Triton launches and autotuning from packs, and passes the rest to the JIT."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from triton.runtime import Autotuner, Heuristics

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.triton import recorder as recording
from sgl_prebuilt.compilers.triton.cache import KIND
from sgl_prebuilt.compilers.triton.recorder import recorder
from sgl_prebuilt.compilers.triton.replaying import Call, Chooser, replaying
from sgl_prebuilt.compilers.triton.tuning import AUTOTUNER, Tuning
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.recording.kernels.section import Specialisation
from sgl_prebuilt.recording.sections import KERNELS

if TYPE_CHECKING:
    from sgl_prebuilt.compilers.triton.launcher import RecordedLauncher
    from sgl_prebuilt.compilers.triton.selection import Shelf


def _request_of(function: Any) -> Request:
    return _request_named(f"{function.__module__}.{function.__name__}")


@cache  # since a kernel that is left to the JIT needs it at every launch
def _request_named(name: str) -> Request:
    return Request(KERNELS, name, "Triton")


def _is_served(function: Any) -> bool:
    if broker.is_on:
        return broker.context.serving
    library = str(function.__module__).partition(".")[0]
    return any(package.partition(".")[0] == library for package in broker.bundles)


def _launcher_of(function: Any) -> "RecordedLauncher":
    launcher: RecordedLauncher | None = function.__dict__.get("_sgl_prebuilt")
    if not (launcher and launcher.shelves is broker.shelves and launcher.specialiser.is_current()):
        from sgl_prebuilt.compilers.triton import launcher as module

        launcher = function._sgl_prebuilt = module.RecordedLauncher(function, _request_of(function))
    return launcher


def _launching(jit: Callable[..., Any]) -> Callable[..., Any]:
    """Written out, and not with `around`, because it runs at every launch."""

    def compile(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with broker.compiling(_request_of(function), absorbs=[KIND]):
            compiled = jit(function, *args, **kwargs)
        if broker.notes_launches and compiled is not None:
            recorder().observe(function, args, kwargs, compiled)
        return compiled

    def run(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not _is_served(function):
            if not broker.is_on:
                return jit(function, *args, grid=grid, warmup=warmup, **kwargs)
            return compile(function, args, {"grid": grid, "warmup": warmup, **kwargs})
        launcher = _launcher_of(function)
        hooks = function.pre_run_hooks
        if warmup or hooks or launcher.specialiser.starred:
            given = {} if launcher.specialiser.starred else launcher.bind(args, kwargs)
            selection = launcher.select(given)
            for hook in hooks if selection else ():  # the JIT calls them itself
                hook(*args, **kwargs)
            if selection and not warmup:
                launcher.launch(grid, args, kwargs)
        else:
            selection = launcher.launch(grid, args, kwargs)
        if selection is None:
            return compile(function, args, {"grid": grid, "warmup": warmup, **kwargs})
        if broker.notes_launches and recorder().awaits_launch:
            recorder().observe(function, args, kwargs)
        return selection.result

    vars(run)["__wrapped__"] = jit
    return run


def _choose(tuning: Tuning) -> Any:
    """The recorded winner of a tuning. None if it has to be timed after all."""
    if not _is_served(tuning.function):
        return recorder().choose(tuning) if broker.recording else None
    if len(tuning.configs) == 1:
        return tuning.configs[0]
    launcher = _launcher_of(tuning.function)
    try:
        shelf = launcher.shelf(tuning.given)
    except UnsupportedError as error:
        miss = Miss(Reason.UNSUPPORTED, [str(error)])
    else:
        if (config := _servable_config(tuning, launcher, shelf)) is not None:
            return config
        lead = f"has no autotuning recorded that serves ({tuning.key})"
        miss = Miss(Reason.NOT_RECORDED, lead=lead)
        if shelf.absence and shelf.absence.details:
            miss = shelf.absence
        for config in () if broker.context.exact else tuning.nearest(shelf.choices)[:1]:
            if launch := _launch_with(tuning, launcher, config):
                miss = shelf.why_not(launch)
    if broker.recording and broker.context.strict:
        note = "Autotuning needs the JIT, so --record-misses saves this only without --strict"
        miss = replace(miss, note=note)
    broker.miss(_request_of(tuning.function), miss)
    tuning.tuner._sgl_prebuilt_missed = tuning.function
    return recorder().choose(tuning) if broker.notes_launches else None


def _goes_by_size(tuning: Tuning) -> bool:
    if not _is_served(tuning.function):
        return broker.recording
    if len(tuning.configs) == 1 or tuning.tuner._sgl_prebuilt_winner is None:
        return False
    with suppress(UnsupportedError):
        return len(tuning.nearest(_launcher_of(tuning.function).shelf(tuning.given).choices)) > 1
    return False


def _choose_again(tuning: Tuning, call: Call) -> Any:
    if not _is_served(tuning.function):
        return recorder().choose_again(tuning, call)
    launcher = _launcher_of(tuning.function)
    return _servable_config(tuning, launcher, launcher.shelf(tuning.given))


def _timing(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The configs that an autotuner tries are a part of its own miss."""
    if not (function := getattr(tuner, "_sgl_prebuilt_missed", None)):
        return original(tuner, *args, **kwargs)
    with broker.compiling(_request_of(function)):
        return original(tuner, *args, **kwargs)


PATCHES = [
    Patch("triton.runtime.jit", "JITFunction.run", _launching, ["grid", "warmup"]),
    Patch(AUTOTUNER, "Autotuner._bench", around(_timing)),
    *recording.PATCHES,
    *replaying(Chooser(_choose, _goes_by_size, _choose_again)),
]


def _servable_config(tuning: Tuning, launcher: "RecordedLauncher", shelf: "Shelf") -> Any:
    recorded = tuning.recorded(shelf.choices)
    # Runs that disagreed have several for the same sizes, and each has its own exact variants.
    alike = recorded if broker.context.exact else tuning.at_these_sizes(shelf.choices)
    attempts = [(config, True) for config in alike]
    if not broker.context.exact:
        attempts += [(config, False) for config in (*recorded, *tuning.nearest(shelf.choices))]
    for config, exact in attempts:
        launch = _launch_with(tuning, launcher, config)
        if launch is None or shelf.find(launch, exact):
            return config
    return next(iter(recorded), None)  # its launch then says what is missing


def _launch_with(
    tuning: Tuning, launcher: "RecordedLauncher", config: Any
) -> Specialisation | None:
    """None if the launch also depends on an inner autotuner."""
    arguments, layer = tuning.given | config.all_kwargs(), tuning.tuner.fn
    while isinstance(layer, Heuristics):
        for name, rule in layer.values.items():
            arguments[name] = rule(arguments)
        layer = layer.fn
    if isinstance(layer, Autotuner):
        return None
    del arguments["grid"], arguments["warmup"]
    return launcher.specialiser.specialise(arguments).launch
