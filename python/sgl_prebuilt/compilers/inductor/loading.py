"""Starts Inductor's adapter for a program that uses a part of it before it compiles any graph."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.state import SUBJECT, is_in_use

_COMPILER = "torch._inductor.compile_fx"
_ENTRANCES = {
    "torch._inductor.codecache": "FxGraphCache.cache_hit_post_compile",
    "torch._inductor.cpu_vec_isa": "VecISA.check_build",
}


def _load_artifact(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import_module(_COMPILER)
    return original(*args, **kwargs)


def _call(module: str, name: str, original: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    if _COMPILER in sys.modules:
        return original(*args, **kw)
    import_module(_COMPILER)  # whose adapter patches this function too
    return attrgetter(name)(sys.modules[module])(*args, **kw)


def _started() -> None:
    for module, name in _ENTRANCES.items() if is_in_use() else ():
        after_import(module, Patch(module, name, around(partial(_call, module, name))).apply)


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
