"""Decides what happens when no entry serves a graph: a miss, or generating its code again.

Generating code is plain Python, and needs no compiler. So where torch's own key matches and only
the further facts are in doubt, Inductor runs, and each kernel that it asks for must be in a pack.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from sympy import Integer
from torch._inductor import config
from torch._inductor.codecache import FxGraphCache
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch._inductor.output_code import CompiledFxGraphConstantsWithGm
from torch._inductor.virtualized import V

from sgl_prebuilt.capture import nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason, differences
from sgl_prebuilt.capture.patches import Patch, around, switched_off, unwrapping
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.inductor import eager, entries, keys
from sgl_prebuilt.compilers.inductor.cpp import cpu_changes
from sgl_prebuilt.compilers.inductor.customisations import ignoring_additions
from sgl_prebuilt.compilers.inductor.describing import (
    graph_request,
    packages,
    summary,
    timing_option,
)
from sgl_prebuilt.compilers.inductor.state import KIND, during, is_in_use, state
from sgl_prebuilt.recording.artifacts.graphs import GRAPH, GUARDS, Facts, is_graph, torch_key
from sgl_prebuilt.recording.artifacts.shipped import Shipped


class _Doubt(NamedTuple):
    #: What is reported if the code that is generated again needs anything that no pack has.
    miss: Miss
    recorded: Facts


def _prepare_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state.lookup = original(*args, **kwargs)
    return state.lookup


def _load_graph(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    request = graph_request(key)
    is_shipped = bool(broker.find(request))
    # Any other entry is in the user's own cache, or in the run's after a miss.
    is_checked = is_shipped or broker.context.strict
    with broker.serving(request) if is_checked else broker.compiling(request):
        result = original(key, *args, **kwargs)
    if result[0] is not None:
        state.lookup = None
        if any(GRAPH in found.artifact.files for found in broker.find(request)):
            broker.hit(request)
    return result


def _compile_graph(
    original: Callable[..., Any], module: Any, inputs: Any, to_check: Any, **options: Any
) -> Any:
    lookup, state.lookup = state.lookup, None
    compile = partial(original, module, inputs, to_check, **options)
    if state.compiling:
        return compile()
    if V.aot_compilation or config.fx_wrapper:
        return _refuse(compile, "it is compiled by AOTInductor, or with fx_wrapper")
    if not is_in_use():
        request = graph_request(for_cpu=_is_for_cpu(module))
        broker.miss(request, Miss(Reason.NOT_RECORDED))
        return _after_a_miss(compile, module, request)

    # Torch skips its cache of graphs if that is switched off, or if AOTAutograd bundles them.
    prepare_key: Callable[..., Any] = FxGraphCache.prepare_key
    keyed, info = lookup or prepare_key(module, inputs, options, to_check, False)
    state.lookup = None
    if not keyed:
        key = keys.key_of_uncached(module, inputs, info["cache_bypass_reason"])
        graph = _generate(compile, module, inputs, key)
        if broker.recording:
            entries.note_graph(key, graph)
        return graph
    if lookup:
        return _generate(compile, module, inputs, keyed[0])
    constants = CompiledFxGraphConstantsWithGm(module)
    if not (graph := FxGraphCache._lookup_graph(keyed[0], inputs, True, None, constants)[0]):
        graph = _generate(compile, module, inputs, keyed[0])
        FxGraphCache._save_graph(keyed[0], graph, inputs, True, None)
    return graph


def _generate(compile: Callable[[], Any], module: Any, inputs: Any, key: str) -> Any:
    request = graph_request(key, _is_for_cpu(module))
    with during(compiling=True), ignoring_additions():
        if not (doubt := _judge(request)):
            return _after_a_miss(compile, module, request)
        with (
            _surviving(module, request, doubt.miss),
            _at_recorded_sizes(inputs, key, doubt.recorded),
            broker.serving(request, doubt.miss),
            during(loading=True, backend_hash=doubt.recorded.backend_hash),
            config.patch(compile_threads=1),  # a worker would not know the recorded tunings
        ):
            result = compile()
    broker.hit(request, reason=Reason.GENERATED_AGAIN)
    return result


def _after_a_miss(compile: Callable[[], Any], module: Any, request: Request) -> Any:
    if eager.is_bare(_is_for_cpu(module)):
        raise eager.RunEagerly(module)
    with _surviving(module, request), during(compiling=True), broker.compiling(request):
        return compile()


@contextmanager
def _surviving(module: Any, request: Request, miss: Miss | None = None) -> Iterator[None]:
    """Any graph may turn out to need C++. Where that cannot be compiled, it runs eagerly."""
    may_run = broker.context.may_compile and eager.is_bare(for_cpu=True)
    spare = eager.copy_of(module) if may_run else None
    try:
        yield
    except (CppCompileError, InvalidCxxCompiler):
        if not spare:
            raise
        if miss:
            broker.miss(request, miss)
        raise eager.RunEagerly(spare) from None


def _at_recorded_sizes(inputs: Any, key: str, recorded: Facts) -> Any:
    """Inductor chooses kernels by the first sizes that it meets, and guards what it relies on.

    It is shown the recorded ones only if this call satisfies the guards that came of those.
    """
    nodes = [value.node for value in inputs if isinstance(value, torch.SymInt)]
    known = recorded.hints
    hints = {n.expr: Integer(known[str(n.expr)]) for n in nodes if str(n.expr) in known}
    if not (hints and state.tracing and key in state.tracing.recorded_graphs):
        return nullcontext()
    return mock.patch.dict(getattr(nodes[0].shape_env, "backed_var_to_val", {}), hints)


def _refuse(compile: Callable[[], Any], obstacle: str) -> Any:
    request = replace(graph_request(), obstacle=obstacle)
    broker.keep(request.refused(obstacle), KIND)
    broker.miss(request)
    with during(compiling=True), broker.compiling(request, absorbs=["native"]):
        return compile()


def _backend_hash(original: Callable[[], str]) -> str:
    """The real one runs ptxas, and Inductor uses it only to name files in its caches."""
    return state.backend_hash or original()


_CODECACHE = "torch._inductor.codecache"
PATCHES = [
    Patch(_CODECACHE, "FxGraphCache.prepare_key", around(_prepare_key)),
    Patch(_CODECACHE, "FxGraphCache._lookup_graph", around(_load_graph), ["key"]),
    Patch("torch._inductor.compile_fx", "fx_codegen_and_compile", around(_compile_graph)),
    Patch("torch.utils._triton", "triton_hash_with_backend", around(_backend_hash)),
    # A backward graph has no frame of Dynamo's around it.
    Patch(
        "torch._inductor.compile_fx",
        "_compile_fx_inner",
        around(unwrapping),
        when=lambda: broker.context.strict,
    ),
    Patch("torch._inductor.config", "compile_threads"),
    Patch("torch._inductor.config", "cpu_backend"),
    nesting.in_pool("torch._inductor.compile_worker.subproc_pool", "SubprocPool"),
    nesting.in_pool("concurrent.futures.process", "ProcessPoolExecutor"),
    nesting.in_pool("concurrent.futures.thread", "ThreadPoolExecutor"),
    # A miss still starts the workers that compile, when it needs them.
    Patch(
        "torch._inductor.async_compile",
        "AsyncCompile.wakeup",
        switched_off,
        when=lambda: is_in_use() and broker.context.serving,
    ),
]


def _judge(request: Request) -> _Doubt | None:
    """Returns None if the graph is a miss that may be compiled."""
    if guards := _guards_of_entries(request):
        lead = f"was recorded only for other sizes, where {' or '.join(guards)}"
        broker.miss(request, state.size_miss or Miss(Reason.CHANGED, lead=lead))
    elif (doubt := _doubt(request.key)) and not timing_option():
        return doubt
    else:
        why_not = state.size_miss or partial(_why_not, request.name, request.key)
        broker.miss(request, doubt.miss if doubt else why_not)
    return None


def _is_for_cpu(module: Any) -> bool:
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = {value.device.type for value in values if isinstance(value, torch.Tensor)}
    return devices == {"cpu"} and config.cpu_backend == "cpp"


def _guards_of_entries(request: Request) -> list[str]:
    same = (f.artifact for f in broker.find(request) if not cpu_changes(f.artifact.inputs))
    return [
        found.inputs[GUARDS] for found in same if GRAPH in found.files and GUARDS in found.inputs
    ]


def _doubt(key: str) -> _Doubt | None:
    """None unless a graph with torch's own key was recorded."""
    shipped = broker.shelves.of_kind(KIND)
    alike = [
        f for f in shipped if torch_key(f.artifact.key) == torch_key(key) and is_graph(f.artifact)
    ]
    if not (recorded := [Facts.of(found.artifact, found.read) for found in alike]):
        return None
    now = keys.made[key]
    if not (checked := [facts for facts in recorded if facts.further]):
        return _Doubt(Miss(Reason.OUTDATED), recorded[0])
    nearest = min(checked, key=lambda facts: len(differences(now.further_facts, facts.further)))
    changes = differences(now.further_facts, nearest.further)
    of_the_cpu = min((cpu_changes(found.artifact.inputs) for found in alike), key=len)
    changes += of_the_cpu
    changes = changes or [f"Inductor made other code for it ({now.gap or 'at other sizes'})"]
    return _Doubt(Miss(Reason.CHANGED, changes), nearest)


def _why_not(name: str, key: str) -> Miss:
    others = [found for found in broker.shelves.named(KIND, name) if is_graph(found.artifact)]
    if not others:
        return Miss(Reason.NOT_RECORDED)
    # The facts of a graph that Inductor does not cache have another form.
    others = [found for found in others if found.artifact.key[0] == key[0]]
    if not others:
        gap = keys.made[key].gap
        return Miss(Reason.CHANGED, [gap]) if gap else Miss(Reason.NOT_RECORDED)
    parts = keys.made[key].torch_facts
    now = packages() | summary(parts)

    def changes(found: Shipped) -> list[str]:
        facts = found.artifact.packages | found.artifact.inputs
        return differences(now, {name: facts[name] for name in facts.keys() & now.keys()})

    nearest = min(others, key=lambda found: len(changes(found)))
    if plain := [text for text in changes(nearest) if not text.endswith(" differs")]:
        return Miss(Reason.CHANGED, plain)
    if not (recorded := Facts.of(nearest.artifact, nearest.read)).further:
        return Miss(Reason.OUTDATED)
    found = differences(parts, recorded.of_torch)
    if any(text.startswith("the graph") for text in found):  # perhaps because of how it was traced
        further = differences(keys.made[key].further_facts, recorded.further)
        found += [text for text in further if not text.startswith(("what the", "how the"))]
    # A tensor of another shape has other strides, and is in the graph's text, too.
    found.sort(key=lambda text: text.endswith(" differs"))
    if symbolic := [text for text in found if re.match(r"input \d+ is .*\bs\d+\b", text)]:
        hint = "Dynamo has made other sizes dynamic, which depends on the first sizes that it met"
        found = [hint, *(text for text in found if text not in symbolic)]
    return Miss(Reason.CHANGED, found or ["Inductor's key differs"])
