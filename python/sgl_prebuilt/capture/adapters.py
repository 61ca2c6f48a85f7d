"""Starts an adapter: all of its patches are checked, and then all are applied or none."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from typing import Any

from sgl_prebuilt._shared.releases import release_of
from sgl_prebuilt.capture import events, nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.errors import UnsupportedError

Release = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Adapter:
    """The `ADAPTER` of a module in `libraries.ADAPTERS`, which must not import its compiler."""

    #: Stands for all that the compiler is asked for, if the adapter has to step aside.
    subject: Request
    #: Called once the compiler is imported.
    patches: Callable[[], Sequence[Patch]]
    #: The oldest and the newest release of each library. An older one does not fit.
    tested: Mapping[str, tuple[Release, Release]] = field(default_factory=dict)
    #: The function that a program calls in order to compile, where stepping aside is reported.
    entrance: Patch | None = None
    #: The section that names it as not served, if its own kind has no artifacts.
    refusals: str = ""
    #: The variables that the run's processes need. Called once its folder has been made.
    variables: Callable[[], Mapping[str, str]] = dict
    #: Called after its patches are applied, and again if the broker gets more packs.
    started: Callable[[], object] = lambda: None
    #: Called by `record` and `run`, once their command has ended.
    finished: Callable[[], object] = lambda: None


#: For each adapter that has started, its patches that are still to be applied. None if unfit.
_waiting: dict[Adapter, list[Patch] | None] = {}


@cache
def adapter_named(name: str) -> Adapter:
    adapter: Adapter = import_module(f"sgl_prebuilt.compilers.{name}").ADAPTER
    return adapter


def start(name: str) -> None:
    """It never raises, because programs take an error from an import for a missing module."""
    adapter = adapter_named(name)
    if adapter not in _waiting:
        _waiting[adapter] = None
        patches, problem = _checked(adapter)
        if problem:
            return _step_aside(adapter, problem)
        _waiting[adapter] = patches
    if (waiting := _waiting[adapter]) is not None:
        for patch in [patch for patch in waiting if patch.when()]:
            waiting.remove(patch)
            patch.apply()
        adapter.started()


def if_it_fits(subject: Request, *patches: Patch, for_misses: bool = False) -> Adapter:
    """One that guards no compiler, so that it can stay out of a library without a miss.

    Unless it is needed `for_misses`, it also stays out if the packs have nothing of its kind.
    """

    def fitting() -> Sequence[Patch]:
        is_wanted = broker.is_in_use(subject.kind) or (for_misses and broker.context.serving)
        return patches if is_wanted and not any(patch.lack() for patch in patches) else ()

    return Adapter(subject, fitting)


def _checked(adapter: Adapter) -> tuple[list[Patch], str]:
    """Its patches, or else why they do not fit."""
    versions = {name: str(import_module(name).__version__) for name in adapter.tested}
    for name, (oldest, newest) in adapter.tested.items():
        release = release_of(versions[name])
        needs = "this sgl-prebuilt needs {} {}.{} to {}.{}".format(name, *oldest, *newest)
        if release < oldest:
            return [], f"{needs}, and this is {versions[name]}"
        if release > newest and name not in _untested:
            _untested.add(name)
            with suppress(RuntimeWarning):
                events.warn(f"{name} {versions[name]} is untested: {needs}")
    installed = " and ".join(map(" ".join, versions.items())) or f"Python {sys.version.split()[0]}"
    try:
        patches = list(adapter.patches())
        lack = next(filter(None, (patch.lack() for patch in patches)), "")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return [], "that needs torch: pip install 'sgl-prebuilt[ops]'"
        return [], f"this sgl-prebuilt does not fit {installed}: {error!r:.200}"
    return patches, lack and f"this sgl-prebuilt needs {lack}, which {installed} lacks"


_untested: set[str] = set()


def _step_aside(adapter: Adapter, problem: str) -> None:
    advice = f"To let it compile, allow {adapter.subject.name!r}"

    @cache
    def name_in_the_recording() -> None:
        broker.keep(adapter.subject.refused(problem), adapter.refusals or adapter.subject.kind)

    def report() -> None:
        broker.miss(adapter.subject, Miss(Reason.NO_ADAPTER, [problem], note=advice))
        if not nesting.current():
            name_in_the_recording()

    def enter(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        report()
        with broker.compiling(adapter.subject, absorbs=("triton_cache", "native")):
            return original(*args, **kwargs)

    if adapter.entrance and not adapter.entrance.lack():  # many import a compiler, and never use it
        replace(adapter.entrance, make=around(enter)).apply()
    else:
        with suppress(UnsupportedError, RuntimeWarning):
            report()


def report_unknown_kind(pack: str, kind: str) -> None:
    """A later release recorded it. Its compiler would run unseen."""
    problem = f"this sgl-prebuilt has no adapter for its artifacts in {pack}, so upgrade it"
    with suppress(UnsupportedError, RuntimeWarning):
        broker.miss(Request(kind, kind), Miss(Reason.NO_ADAPTER, [problem]))
