"""Starts Inductor's adapter for a program that loads a saved graph, and compiles none."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.state import SUBJECT, is_in_use

_COMPILER, _CODECACHE = "torch._inductor.compile_fx", "torch._inductor.codecache"


def _load_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import_module(_COMPILER)
    return original(*args, **kwargs)


def _load_code(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _COMPILER in sys.modules:
        return original(*args, **kwargs)
    import_module(_COMPILER)  # whose adapter patches this function too
    return sys.modules[_CODECACHE].FxGraphCache.cache_hit_post_compile(*args, **kwargs)


def _started() -> None:
    if is_in_use():
        patch = Patch(_CODECACHE, "FxGraphCache.cache_hit_post_compile", around(_load_code))
        after_import(_CODECACHE, patch.apply)


_PATCHES = [
    Patch(
        "torch._inductor.standalone_compile",
        f"{kind}.load",
        around(_load_artifact),
        optional=True,
        when=is_in_use,
    )
    for kind in ("CompiledArtifact", "CacheCompiledArtifact")
]
ADAPTER = Adapter(SUBJECT, lambda: _PATCHES, started=_started)
