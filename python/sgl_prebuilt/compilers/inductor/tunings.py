"""Records the config that each of Inductor's kernels ended up with, and gives it only that one.

That covers every way in which Inductor tunes a kernel at run time, coordinate descent included.
A template, such as a matrix product of max-autotune, has its one config written in its source.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from sgl_prebuilt.capture import held, nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.nesting import Parent
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.compilers.inductor.describing import gpus, machine, packages
from sgl_prebuilt.compilers.inductor.state import EVERYTHING, KIND, ORIGIN, during, is_in_use, state
from sgl_prebuilt.recording.artifacts.graphs import TUNING
from sgl_prebuilt.recording.artifacts.shipped import Shipped

#: The kind of the kernels' code, which Triton's adapter has held back.
_COMPILED = "triton_cache"
_UNLAUNCHED = Miss(Reason.NOT_RECORDED, lead="was not launched when its graph was recorded")


@dataclass
class _Kernel:
    #: By their keys, the graphs that launch it. Inductor shares equal kernels between graphs.
    graphs: dict[str, Parent] = field(default_factory=dict)
    #: The recorded tuning that it was given.
    imposed: Shipped | None = None
    #: No pack has it, so its first launch is a miss.
    deferred: bool = False
    #: How many graphs it had when it was last recorded.
    noted: int | None = None


_kernels: WeakKeyDictionary[Any, _Kernel] = WeakKeyDictionary()


def _about(kernel: Any) -> _Kernel:
    return _kernels.get(kernel) or _kernels.setdefault(kernel, _Kernel())


def _adopt(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Notes which kernels a graph's code has, since they are tuned only at their first launch."""
    module = original(*args, **kwargs)
    if (graph := nesting.current()) and graph.origin == ORIGIN:
        for value in list(vars(module).values()):
            if issubclass(type(value), CachingAutotuner):
                _about(value).graphs[graph.key] = graph
    return module


def _in_its_graph(kernel: Any) -> AbstractContextManager[None]:
    """One that was a miss comes first, since it lets the kernel compile."""
    graphs = [] if nesting.current() else reversed(_about(kernel).graphs.values())
    return max(graphs, key=lambda graph: graph.missed, default=None) or nullcontext()


def _tune(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _in_its_graph(kernel):
        return original(kernel, *args, **kwargs)


def _bench(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _in_its_graph(kernel):
        if not state.compiling and not _about(kernel).deferred:
            broker.miss(_request(kernel), Miss(Reason.NOT_RECORDED, lead="would be tuned"))
        return original(kernel, *args, **kwargs)


def _precompile(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    about = _about(kernel)
    if state.loading and not kernel.compile_results:
        if _is_template(kernel):
            # Its first launch asks triton.compile, which tells it from others of its name.
            about.deferred = not broker.shelves.named(_COMPILED, kernel.fn.__name__)
            return None
        if not (found := broker.find(_request(kernel))):
            about.deferred = True  # its first launch may never come, as when it was recorded
            return None
        about.imposed = found[0]
        _impose(kernel, pickle.loads(found[0].read(TUNING)))
    with _in_its_graph(kernel):
        if not about.deferred:
            return original(kernel, *args, **kwargs)
        broker.miss(request := _request(kernel), _UNLAUNCHED)
        about.graphs = {key: replace(graph, missed=True) for key, graph in about.graphs.items()}
        with broker.compiling(request):
            return original(kernel, *args, **kwargs)


def _run(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, about = original(kernel, *args, **kwargs), _about(kernel)
    is_trial = (state.compiling and not state.tuning) or kwargs.get("benchmark_run")
    if about.noted != len(about.graphs) and not is_trial and kernel.launchers:
        about.noted = len(about.graphs)
        _note(kernel, about)
    return result


def _tune_early(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with during(tuning=True):
        return original(*args, **kwargs)


_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
PATCHES = [
    Patch("torch._inductor.codecache", "PyCodeCache.load_by_key_path", around(_adopt)),
    Patch(_HEURISTICS, "CachingAutotuner.bench", around(_bench)),
    Patch(_HEURISTICS, "CachingAutotuner.precompile", around(_precompile)),
    Patch(_HEURISTICS, "CachingAutotuner.autotune_to_one_config", around(_tune)),
    Patch(_HEURISTICS, "CachingAutotuner.coordinate_descent_tuning", around(_tune)),
    Patch(_HEURISTICS, "CachingAutotuner._combo_sequential_autotune", around(_tune), optional=True),
    Patch(
        "torch._inductor.codegen.wrapper",
        "PythonWrapperCodegen.generate_and_run_autotune_block",
        around(_tune_early),
    ),
    # A served launch stays as fast as it was.
    Patch(
        _HEURISTICS,
        "CachingAutotuner.run",
        around(_run),
        when=lambda: broker.recording and is_in_use(),
    ),
]


def _is_template(kernel: Any) -> bool:
    """Inductor gives each other kind its file's name."""
    return not kernel.filename


def _request(kernel: Any) -> Request:
    # Inductor names a kernel's file after a hash of its content.
    facts = {"the source": f"#{Path(kernel.filename or '').stem}", **machine()}
    return Request(KIND, kernel.fn.__name__, ORIGIN, facts, packages(), [EVERYTHING], gpus=gpus())


def _impose(kernel: Any, fields: dict[str, Any]) -> None:
    from triton import Config  # which a program with no GPU may lack

    config = Config({})
    vars(config).update(fields, found_by_coordesc=True, found_by_combo_autotune=True)
    kernel.configs = [config]
    # Or Inductor would add a config with a smaller block, and time the two.
    kernel.inductor_meta["dynamic_scale_rblock"] = False


def _note(kernel: Any, about: _Kernel) -> None:
    request, parents = _request(kernel), list(filter(None, about.graphs))
    try:
        (launcher,) = kernel.launchers
        content = pickle.dumps(vars(launcher.config))
        held.release(_COMPILED, launcher.cache_hash, parents, also_if_served=not about.imposed)
    except Exception as error:  # a program is not to fail for being watched
        broker.keep(request.refused(f"its code could not be recorded: {error!r}"), KIND)
        return
    if found := about.imposed:
        if any(map(found.artifact.lacks_parent, parents)):
            broker.keep(Made(found.artifact, found.contents()), KIND, parents)
    elif not _is_template(kernel):
        broker.keep(request.made({TUNING: content}), KIND, parents)
