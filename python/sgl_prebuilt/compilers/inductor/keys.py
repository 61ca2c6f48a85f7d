"""Completes the keys of Inductor's cache of graphs, and of AOTAutograd's above it.

Torch's own key comes first, and then a digest of the facts that it leaves out. So a graph whose
further facts differ, or are unknown, can still be told from one that was never recorded.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch._inductor import codecache, decomposition

from sgl_prebuilt.capture import values
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.inductor import hashing
from sgl_prebuilt.compilers.inductor.customisations import customisations, tracing_customisations
from sgl_prebuilt.compilers.inductor.describing import hardware, key_parts, outline
from sgl_prebuilt.compilers.inductor.fingerprints import UNKNOWN, fingerprint, guarded
from sgl_prebuilt.compilers.inductor.graph_facts import graph_facts
from sgl_prebuilt.compilers.inductor.settings import settings, tracing_settings
from sgl_prebuilt.compilers.inductor.state import is_in_use, state
from sgl_prebuilt.compilers.inductor.tracing import traces_only_torch
from sgl_prebuilt.recording.artifacts.graphs import SEPARATOR
from sgl_prebuilt.recording.artifacts.keys import key_of

_UNCACHED = "Inductor's key"


class Key(NamedTuple):
    #: What torch's key was made from, and what this file adds.
    torch_facts: dict[str, str]
    further_facts: dict[str, str]
    #: The size that each symbol had.
    hints: Mapping[str, int] = {}

    @property
    def gap(self) -> str:
        """Why it is not complete, if it is not."""
        if reason := self.further_facts.get(_UNCACHED):
            return f"Inductor does not cache it: {reason.removeprefix(UNKNOWN)}"
        unknown = (pair for pair in self.further_facts.items() if pair[1].startswith(UNKNOWN))
        texts = (f"{name} cannot be compared, as {v.removeprefix(UNKNOWN)}" for name, v in unknown)
        return next(texts, "")


#: Each key that this process has made.
made: dict[str, Key] = {}


def _graph_key(
    original: Callable[..., Any], module: Any, inputs: Any, *args: Any, **kwargs: Any
) -> tuple[str, list[str]]:
    hashing.recall_torch()
    key, lines = original(module, inputs, *args, **kwargs)
    facts = guarded(lambda: _shared_facts(module, inputs))
    return _complete(key, Key(key_parts(lines), facts, _hints(inputs))), lines


def _autograd_key(
    original: Callable[..., Any], module: Any, inputs: Any, aot_config: Any, *args: Any, **kw: Any
) -> tuple[str, list[str]]:
    """An entry of AOTAutograd names its graphs' keys, which are then not made again."""

    def facts() -> dict[str, str]:
        graph = getattr(module, "gm", module)
        found = _shared_facts(graph, inputs) | tracing_settings()
        found |= tracing_customisations(aot_config.decompositions)
        if not traces_only_torch(graph, inputs):
            found["the traced code"] = f"{UNKNOWN}it is not all torch's own"
        return found

    hashing.recall_torch()
    if state.tracing and [*module.parameters(), *module.buffers()]:
        state.tracing.obstacle = "its graph holds tensors of the program's"
    key, lines = original(module, inputs, aot_config, *args, **kw)
    return _complete(key, Key({}, guarded(facts))), lines


def key_of_uncached(module: Any, inputs: Any, reason: str) -> str:
    """It only names the graph, whose code is then generated again."""
    parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    facts = {"the graph": fingerprint([part.code for part in parts])}
    facts |= {f"input {number}": outline(value) for number, value in enumerate(inputs)}
    further = {_UNCACHED: f"{UNKNOWN}{reason}"} | guarded(lambda: _shared_facts(module, inputs))
    return _complete(f"u{key_of(facts, {})}", Key(facts, further, _hints(inputs)))


def facts_without_a_graph() -> dict[str, str]:
    """What else would be in the keys of AOTAutograd's entry and of its graph."""

    def facts() -> dict[str, str]:
        hashing.recall_torch()
        builds = repr([codecache.torch_key(), codecache.CacheBase.get_system()])
        options = torch._inductor.config.save_config_portable(ignore_private_configs=False)
        found = {
            "the builds": opaque(builds),
            "Inductor's config": opaque(values.outline(options, 9)),
        }
        found["the default dtype"] = str(torch.get_default_dtype())
        found |= customisations() | settings() | hardware() | tracing_settings()
        return found | tracing_customisations(decomposition.select_decomp_table())

    return guarded(facts)


def _shared_facts(module: Any, inputs: Any) -> dict[str, str]:
    facts = customisations() | graph_facts(module, inputs) | settings() | hardware()
    return {**facts, **state.trusted_facts}


def _hints(inputs: Any) -> dict[str, int]:
    nodes = (value.node for value in inputs if isinstance(value, torch.SymInt))
    return {str(n.expr): int(n.hint) for n in nodes if n.expr.is_Symbol and n.hint is not None}


def _complete(key: str, facts: Key) -> str:
    further = key_of(facts.further_facts, {})
    made[whole := f"{key}{SEPARATOR}{further}"] = facts
    return whole


def _without_host_compiler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """$CXX matters only to the C++ kernels, which are native modules with keys of their own."""
    return {name: value for name, value in original(*args, **kwargs).items() if name != "cpp.cxx"}


def _for_any_machine(original: Callable[..., None], details: Any, *args: Any, **kw: Any) -> None:
    original(details, *args, **kw)
    details.default_dtype = torch.get_default_dtype()  # which torch 2.11 leaves out
    vars(details).pop("cpp_runtime_thread_count", None)  # see cpp.py


_CODECACHE = "torch._inductor.codecache"
PATCHES = [
    Patch(module, name, around(wrapper), when=is_in_use)
    for module, name, wrapper in (
        ("torch._inductor.config", "__class__.save_config_portable", _without_host_compiler),
        (_CODECACHE, "FxGraphHashDetails.__init__", _for_any_machine),
        (_CODECACHE, "compiled_fx_graph_hash", _graph_key),
        ("torch._functorch._aot_autograd.autograd_cache", "autograd_cache_key", _autograd_key),
    )
]
