"""Records and serves the entries of Inductor's cache of graphs, and of AOTAutograd's above it.

Both caches are moved to the scratch folder, wherever the program has put Inductor's other files.
So only a pack's entries are served, and a graph is recorded even if the user's cache has it.
"""

import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.cudagraph_utils import BoxedDeviceIndex
from torch._inductor.utils import BoxedBool
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.capture import nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around, switched_off
from sgl_prebuilt.compilers.inductor import hashing, keys
from sgl_prebuilt.compilers.inductor.cpp import cpu_changes, cpu_facts
from sgl_prebuilt.compilers.inductor.describing import (
    constants_of,
    graph_request,
    summary,
    timing_option,
)
from sgl_prebuilt.compilers.inductor.scrubbing import scrubbed
from sgl_prebuilt.compilers.inductor.state import KIND, during, is_in_use, state
from sgl_prebuilt.pack.artifacts import CONSTANTS, GENERATED_AGAIN
from sgl_prebuilt.recording.artifacts.graphs import (
    AUTOGRAD,
    FACTS,
    GRAPH,
    GUARDS,
    Facts,
    backend_hash_in,
    has_unchecked_entry,
)
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_COMPILER_CALL = re.compile(r"^\w+ = async_compile\.(\w+)\(", re.MULTILINE)
_NAMES_CUBINS = "its C++ wrapper loads cubins that only generating it writes"
#: Whether each graph that this process has used, by its key, has an entry to serve.
_servable: dict[str, bool] = {}


def _folder_of(original: Callable[..., str], cache: type, key: str) -> str:
    """Torch evaluates the guards of each entry that it finds there."""
    if state.in_own_folder:
        return original(cache, key)
    folder = broker.folder(KIND) / "entries" / key
    folder.mkdir(parents=True, exist_ok=True)
    for found in _shipped(key):
        is_unfit = has_unchecked_entry(found.artifact) or cpu_changes(found.artifact.inputs)
        files = {} if is_unfit else found.artifact.files
        for name in files.keys() & {GRAPH, AUTOGRAD}:
            if not (folder / files[name]).exists():
                write_shared(folder / files[name], found.read(name), folder.parent)
    return str(folder)


def _load_graph(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    result = original(key, *args, **kwargs)
    if result[0] is not None:
        if state.tracing:
            state.tracing.graphs.append(key)
        _servable.setdefault(key, any(GRAPH in f.artifact.files for f in _shipped(key)))
    return result


def _shipped(key: str) -> list[Shipped]:
    return broker.shelves.with_key(KIND, key)


def _load_code(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Of an entry, or of a graph in a file that the program has loaded."""
    whole = nullcontext() if nesting.current() else broker.serving(graph_request())
    # A worker would not know the recorded tunings, and has nothing to compile.
    with whole, during(loading=True), config.patch(compile_threads=1):
        return original(*args, **kwargs)


def _save_graph(original: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    _servable.pop(key, None)
    original(key, *args, **kwargs)
    if key not in _servable:
        _refuse(key, "Inductor could not save this graph in its cache")


def _write_graph(original: Callable[..., None], key: str, content: bytes) -> None:
    original(key, content)
    _servable[key] = False
    if broker.recording and key in keys.made:  # not one that the program has loaded
        note_graph(key, pickle.loads(content), content)


def _write_autograd(original: Callable[..., None], key: str, content: bytes) -> None:
    """Such an entry only saves time. It holds the keys of its graphs."""
    original(key, content)
    if state.tracing:  # it may have found one whose graph did not fit
        state.tracing.entries.pop(key, None)
    graphs = {graph: ok for graph, ok in _servable.items() if graph.encode() in content}
    if broker.recording and key in keys.made and not keys.made[key].gap:
        entry = pickle.loads(content)
        # A backward graph is compiled later, under settings that this key does not have.
        is_whole = graphs and all(graphs.values()) and not entry.compiled_bw
        is_bundle = hasattr(entry.compiled_fw, "result")  # which has its own copy of the graph
        if is_whole and not is_bundle and (data := scrubbed(content)):
            _note(key, {AUTOGRAD: data}, entry, {}, parents=list(graphs))
            if state.tracing:
                state.tracing.entries[key] = entry.guards_expr


def _find_autograd(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    result = original(key, *args, **kwargs)
    is_whole = result and key in keys.made and not (keys.made[key].gap or result[0].compiled_bw)
    if is_whole and state.tracing:
        state.tracing.entries[key] = result[0].guards_expr
    return result


def load(key: str, guards: str | None) -> Callable[..., Any] | None:
    """The function of AOTAutograd's entry, for a trace whose guards cover the entry's."""
    shipped = (
        found for found in _shipped(key) if found.artifact.inputs.get(GUARDS) == (guards or None)
    )
    if not (found := next(shipped, None)):
        return None
    entry = pickle.loads(found.read(AUTOGRAD))
    entry.guards_expr = None
    options = {"cudagraphs": BoxedBool(False), "boxed_forward_device_index": BoxedDeviceIndex(None)}
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
        function = entry.wrap_post_compile([], entry.sanitized_aot_config, options)
    return lambda *args: function(list(args))


def note_graph(key: str, graph: Any, entry: bytes = b"") -> None:
    """Without an entry, its code is generated again at each start."""
    made = keys.made[key]
    if state.tracing:
        state.tracing.graphs.append(key)
    if obstacle := _obstacle(graph.source_code):
        return _refuse(key, obstacle)
    backend_hash = backend_hash_in(graph.source_code.encode())
    files = {
        FACTS: Facts(made.torch_facts, made.further_facts, backend_hash, made.hints).to_bytes()
    }
    inputs = summary(made.torch_facts) | cpu_facts(graph.source_code)
    gap = made.gap or (_NAMES_CUBINS if "loadKernel(" in graph.source_code else "")
    if not gap and (data := scrubbed(entry)):
        _servable[key], files[GRAPH] = True, data
        inputs |= {CONSTANTS: constants} if (constants := constants_of(graph)) else {}
    else:
        inputs[GENERATED_AGAIN] = gap or "its code holds a private path"
        if option := timing_option():
            reason = f"{inputs[GENERATED_AGAIN]}, and with {option} no code is made untimed"
            return _refuse(key, reason)
    _note(key, files, graph, inputs)
    hashing.keep(key)


def _note(
    key: str,
    files: dict[str, bytes],
    entry: Any,
    facts: dict[str, str],
    parents: Sequence[str] = (),
) -> None:
    inputs = facts | ({GUARDS: entry.guards_expr} if entry.guards_expr else {})
    broker.keep(graph_request(key).made(files, inputs=inputs), KIND, parents)


def _refuse(key: str, reason: str) -> None:
    _servable[key] = False
    broker.keep(graph_request(key).refused(reason), KIND)


@contextmanager
def _own_folder(original: Callable[..., Any], folder: str) -> Iterator[None]:
    with during(in_own_folder=True), original(folder):
        yield


def _obstacle(code: str) -> str:
    """Why the Python that Inductor wrote for a graph cannot run with no compiler and no tuning."""
    if "ensure_triton_kernel_compiles_started" in code:
        return "its C++ wrapper compiles kernels as it runs. Set triton.autotune_at_compile_time"
    others = set(_COMPILER_CALL.findall(code)) - {"triton", "cpp", "cpp_pybinding"}
    return f"it has kernels of Inductor's kind {min(others)!r}" if others else ""


_FX = "torch._inductor.codecache", "FxGraphCache"
_AOT = "torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache"
PATCHES = [
    Patch(module, f"{owner}.{name}".lstrip("."), make, when=is_in_use)
    for module, owner, name, make in (
        (*_FX, "_get_tmp_dir_for_key", around(_folder_of)),
        (*_FX, "get_remote_cache", switched_off),
        (*_FX, "_lookup_graph", around(_load_graph)),
        (*_FX, "cache_hit_post_compile", around(_load_code)),
        (*_FX, "_save_graph", around(_save_graph)),
        (*_FX, "_write_to_local_cache", around(_write_graph)),
        (*_AOT, "_get_tmp_dir_for_key", around(_folder_of)),
        (*_AOT, "get_remote_cache", switched_off),
        (*_AOT, "_lookup", around(_find_autograd)),
        (*_AOT, "_write_to_local_cache", around(_write_autograd)),
        # A bundle would hold every candidate of a tuning, and the paths of this machine.
        ("torch._inductor.triton_bundler", "TritonBundler", "is_enabled", switched_off),
        ("torch._inductor.standalone_compile", "", "temporary_cache_dir", around(_own_folder)),
    )
]
