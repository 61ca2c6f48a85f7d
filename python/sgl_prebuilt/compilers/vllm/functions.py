"""The shortcut for a model's compiled function, with which vLLM skips Dynamo and Inductor."""

import inspect
import json
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from types import CodeType
from typing import Any

from sgl_prebuilt.capture import events, shortcuts
from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import differences
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.reads import Reads
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.inductor.state import during
from sgl_prebuilt.compilers.vllm.release import KIND, ORIGIN, packages
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.artifacts import listed
from sgl_prebuilt.pack.tags import running_python
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_DECORATORS, _BACKENDS = "vllm.compilation.decorators", "vllm.compilation.backends"
_FUNCTION, _FACTS = "function.pickle", "facts.json"


class _Work(threading.local):
    def __init__(self) -> None:
        #: The function that is being loaded, and those of its pieces that have been, by content.
        self.served: Shipped | None = None
        self.loaded: dict[str, Any] = {}
        #: Of the one that is being recorded.
        self.read: Reads | None = None
        self.pieces: dict[str, Any] = {}


_work = _Work()


def _compile(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    from sgl_prebuilt.compilers.inductor import cpp, describing, fingerprints, keys
    from sgl_prebuilt.compilers.vllm.facts import facts_of

    if sys.modules["vllm.envs"].VLLM_DISABLE_COMPILE_CACHE:
        return original(model, *args, **kwargs)
    facts = fingerprints.guarded(lambda: facts_of(model, (args, kwargs)))
    named = KIND, type(model).__name__, ORIGIN, facts, packages() | describing.packages()
    request = Request(*named, gpus=describing.gpus(), python=running_python())
    found = shortcuts.find(request, lambda found: cpp.cpu_changes(found.artifact.inputs))
    if found and (function := _load(model, found)):
        broker.hit(request, found)
        return function
    gap = keys.Key({}, facts).gap
    if broker.context.serving:
        _say_why_not(request, gap)
    _work.read, _work.pieces = Reads() if broker.recording else None, {}
    try:
        function = original(model, *args, **kwargs)
        if _work.read:
            _keep(request, model, function, _work.read, gap)
    finally:
        _work.read, _work.pieces = None, {}
    return function


def _load(model: Any, found: Shipped) -> Any:
    """None if vLLM cannot load it. Then it says why."""
    load = inspect.unwrap(sys.modules[_DECORATORS]._try_load_aot_compiled_fn)
    _work.served = found
    try:
        function = load(model, str(found.path(_FUNCTION)))
    finally:
        _work.served, _work.loaded = None, {}
    model.was_aot_compile_fn_loaded_from_disk = function is not None
    return function


def _say_why_not(request: Request, gap: str) -> None:
    from sgl_prebuilt.compilers.inductor.cpp import cpu_changes

    def changes(found: Shipped) -> list[str]:
        recorded = found.artifact.packages | json.loads(found.read(_FACTS))
        changed = differences({**request.packages, **request.facts}, recorded)
        return changed or [*shortcuts.changes(found), *cpu_changes(found.artifact.inputs)]

    others = broker.find(request) or broker.shelves.named(KIND, request.name)
    if causes := min(map(changes, others), key=len, default=[]):
        with suppress(RuntimeWarning):
            events.warn(
                f"vLLM traces {request.name} again, which takes longer: {gap or listed(causes)}"
            )


def _keep(request: Request, model: Any, function: Any, read: Reads, gap: str) -> None:
    from sgl_prebuilt.compilers.inductor.cpp import cpu_facts
    from sgl_prebuilt.compilers.vllm.facts import modules_of

    try:
        if gap:
            raise UnsupportedError(gap)
        files = _files(function)
        modules = modules_of(model) | set(_modules_of_ops(function))
    except Exception as error:  # a program is not to fail for being watched
        with suppress(RuntimeWarning):
            events.warn(f"vLLM will trace {request.name} at each start: {error}")
        return
    for module in modules:
        read.add_module(module)
    read.add_package("vllm")
    shown = {"the key": f"#{request.key}"}
    shown |= cpu_facts("".join(data.decode("latin-1") for data in files.values()))
    shortcuts.keep(request, files | {_FACTS: json.dumps(request.facts).encode()}, read, shown)


def _files(function: Any) -> dict[str, bytes]:
    from sgl_prebuilt.compilers.inductor.scrubbing import scrubbed
    from sgl_prebuilt.compilers.vllm import pieces

    # Torch would store the text of each traced file, which `Reads` compares instead.
    own = function._artifacts
    function._artifacts = replace(own, source_info=type(own.source_info)(set()))
    try:
        files = {_FUNCTION: scrubbed(type(function).serialize(function).serialized_data)}
    finally:
        function._artifacts = own
    if not sys.modules["vllm.envs"].VLLM_USE_MEGA_AOT_ARTIFACT:
        saved = cache(pieces.saved)  # most layers share one graph
        files |= {name: saved(piece) for name, piece in _work.pieces.items()}
    if None in files.values():
        raise UnsupportedError("its saved form is incomplete, or holds a private path")
    return {name: data for name, data in files.items() if data}


def _modules_of_ops(function: Any) -> list[str]:
    """Those that say what its custom ops return, or what they consist of."""
    from sgl_prebuilt.compilers.inductor.ownership import modules_behind

    torch, found = sys.modules["torch"], []
    graphs = function._artifacts.compiled_fn.graph_module.modules()
    targets = {node.target for g in graphs if hasattr(g, "graph") for node in g.graph.nodes}
    for target in targets:
        packet = getattr(target, "overloadpacket", target)
        name = str(getattr(packet, "_qualified_op_name", "aten::"))
        if not name.startswith(("aten::", "prims::")):
            fake = torch._library.simple_registry.singleton.find(name).fake_impl.kernel
            found += modules_behind(fake.func) if fake else []
            is_composite = "CompositeImplicitAutograd" in torch._C._dispatch_dump(name)
            found += ["__main__"] * is_composite  # torch does not say where its body is
    return found


def _note_code(original: Callable[..., None], sources: Any, code: CodeType) -> None:
    """Dynamo has traced it."""
    original(sources, code)
    if _work.read and (module := inspect.getmodule(code)):
        _work.read.add_code(code, module.__name__)


def _split_and_compile(original: Callable[..., Any], backend: Any, *args: Any, **kw: Any) -> Any:
    """Its passes read the clock and much else, so Inductor's adapter alone could not key them."""
    from sgl_prebuilt.compilers.inductor.fingerprints import guarded
    from sgl_prebuilt.compilers.vllm.facts import facts_of_passes

    if _work.served:
        return original(backend, *args, **kw)
    facts = guarded(lambda: facts_of_passes(backend.vllm_config))
    with during(trusted="vllm", trusted_facts=facts):
        return original(backend, *args, **kw)


def _compile_piece(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from sgl_prebuilt.compilers.inductor.eager import or_eagerly
    from sgl_prebuilt.compilers.vllm import pieces

    (call := inspect.signature(original).bind(*args, **kwargs)).apply_defaults()
    # Out here, since vLLM refuses a result of Inductor's that it cannot save.
    piece = or_eagerly(lambda: original(*args, **kwargs), call.arguments["graph"])
    if _work.read:
        name = pieces.name_of(call.arguments["compile_range"], call.arguments["graph_index"])
        _work.pieces[name] = piece
    return piece


def _load_piece(
    original: Any,
    manager: Any,
    graph: Any,
    example_inputs: Any,
    graph_index: int,
    compile_range: Any,
) -> Any:
    """Never from vLLM's own cache, since a program can name a warm one in its config."""
    from sgl_prebuilt.compilers.vllm import pieces

    name = pieces.name_of(compile_range, graph_index)
    if not _work.served or name not in _work.served.artifact.files:
        return None
    if (content := _work.served.artifact.files[name]) not in _work.loaded:
        _work.loaded[content] = pieces.load(_work.served.path(name), graph)
    return _work.loaded[content]


_PIECE = "graph", "graph_index", "compile_range"
ADAPTER = if_it_fits(
    Request(KIND, "vLLM's compiled functions", ORIGIN),
    Patch(
        "vllm.compilation.wrapper", "TorchCompileWithNoGuardsWrapper.aot_compile", around(_compile)
    ),
    Patch(_DECORATORS, "_try_load_aot_compiled_fn", around(lambda *_: None)),
    Patch(_BACKENDS, "VllmBackend.__call__", around(_split_and_compile)),
    Patch(_BACKENDS, "CompilerManager.compile", around(_compile_piece), _PIECE),
    Patch(_BACKENDS, "CompilerManager.load", around(_load_piece), _PIECE),
    Patch("torch._dynamo.package", "SourceInfo.add_code", around(_note_code)),
    for_misses=True,
)
