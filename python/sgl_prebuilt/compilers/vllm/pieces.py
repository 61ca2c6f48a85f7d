"""The graphs that vLLM splits a function into, where it saves each in a file of its own."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._inductor.standalone_compile import CompiledArtifact
from torch.compiler._cache import CacheArtifactManager

from sgl_prebuilt.compilers.inductor.scrubbing import scrubbed

#: Torch's other kinds hold tunings, which are recorded with their kernels, and the sizes seen.
_ENTRIES = "inductor", "aot_autograd"


def name_of(compile_range: Any, index: int) -> str:
    return f"pieces/{compile_range.start}-{compile_range.end}-{index}/graph"


def saved(piece: Any) -> bytes | None:
    """As `load` reads it. None if it cannot be stored."""
    if not getattr(piece, "_artifacts", None):
        return None
    found = CacheArtifactManager.deserialize(piece._artifacts[0]) or {}
    with CacheArtifactManager.with_fresh_cache(), tempfile.TemporaryDirectory() as folder:
        for kind, entry in ((k, e) for k in _ENTRIES for e in found.get(k, ())):
            if not (data := scrubbed(entry.content)):
                return None
            CacheArtifactManager.record_artifact(kind, entry.key, data)
        type(piece)(None, CacheArtifactManager.serialize()).save(path=f"{folder}/graph")
        return Path(folder, "graph").read_bytes()


def load(path: Path, graph: Any) -> Callable[..., Any]:
    from torch._inductor.compile_fx import graph_returns_tuple

    piece = CompiledArtifact.load(path=str(path))
    return piece if graph_returns_tuple(graph) else lambda *args: piece(*args)[0]
