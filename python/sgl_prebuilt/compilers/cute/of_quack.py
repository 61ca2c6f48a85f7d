"""The shortcut for quack's cache of CuTe DSL kernels."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import Any

from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import captured
from sgl_prebuilt.compilers.cute.objects import CachedObject
from sgl_prebuilt.compilers.cute.release import KIND

_MODULE = "quack.cache.jit"
#: By the thread and the function that compiles it, a kernel that quack has just looked for in vain.
_wanted: dict[tuple[int, str], CachedObject] = {}
#: By their names, which are all that quack's key has of them.
_decorated: dict[str, list[Callable[..., Any]]] = defaultdict(list)


def _hash_key(original: Callable[..., str], key: tuple[Any, ...]) -> str:
    """Quack calls this just before it looks for the file."""
    quack, digest = sys.modules[_MODULE], original(key)
    held = "".join(captured(function, depth=2) for function in _decorated[str(key[0])])
    kernel = CachedObject(str(key[0]), "quack", ("quack-kernels", "quack"), digest + held)
    folder: Path = quack.get_cache_path() / quack._compute_source_fingerprint()
    if not kernel.put_at(folder / f"{digest}.o") and broker.recording:
        _wanted[get_ident(), str(key[0])] = kernel
    return digest


def _decorate(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    _decorated[function.__qualname__].append(function)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if not (kernel := _wanted.pop((get_ident(), function.__qualname__), None)):
            return function(*args, **kwargs)
        path = None
        kernel.start_tracing()
        try:
            compiled = function(*args, **kwargs)
            kernel.own_path.parent.mkdir(parents=True, exist_ok=True)
            name = sys.modules[_MODULE].EXPORT_FUNC_NAME
            with suppress(Exception):  # quack will meet it too, and warn
                compiled.export_to_c(object_file_path=str(kernel.own_path), function_name=name)
                path = kernel.own_path
        finally:
            kernel.stop_tracing(path)
        return compiled

    return original(traced if broker.recording else function)


ADAPTER = if_it_fits(
    Request(KIND, "quack's kernels", "quack"),
    Patch(_MODULE, "_key_to_hash", around(_hash_key)),
    Patch(_MODULE, "jit_cache", around(_decorate)),
    *(
        Patch(_MODULE, n)
        for n in ("get_cache_path", "_compute_source_fingerprint", "EXPORT_FUNC_NAME")
    ),
)
