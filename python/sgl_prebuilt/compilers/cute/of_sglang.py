"""The shortcut for SGLang's cache of CuTe DSL kernels."""

import sys
import traceback
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any

from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.cute.objects import CachedObject
from sgl_prebuilt.compilers.cute.release import KIND

_MODULE, _ORIGIN = "sglang.kernels.jit.cute_aot_cache", "SGLang"
#: By its path, the kernel that SGLang has last looked for in vain. It goes on to trace that one.
_wanted: dict[Path, CachedObject] = {}


def _look(original: Callable[..., bool], cache: Any, key: Any) -> bool:
    while _wanted:
        _wanted.popitem()[1].stop_tracing(None)
    path = _path_of(cache, key)
    # The folder's name is the cache's own, or else a digest of its sources.
    name = path.parent.name
    kernel = CachedObject(name, _ORIGIN, ("sglang", "sglang"), f"{name}/{path.name}")
    kernel.put_at(path)
    if not (is_there := original(cache, key)):
        _wanted[path] = kernel
        kernel.start_tracing(*_caller())
    return is_there


def _export(original: Callable[..., None], cache: Any, key: Any, compiled: Any) -> None:
    original(cache, key, compiled)
    if kernel := _wanted.pop(path := _path_of(cache, key), None):
        kernel.stop_tracing(path)


def _caller() -> list[FrameType]:
    """The function that has asked the cache, and will choose the kernel's parameters."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = "sgl_prebuilt.", _MODULE
    return list(
        islice((f for f in frames if not str(f.f_globals.get("__name__")).startswith(ours)), 1)
    )


def _path_of(cache: Any, key: Any) -> Path:
    return Path(cache.cache_path, f"{cache._key_to_hash(key)}.o")


ADAPTER = if_it_fits(
    Request(KIND, "SGLang's CuTe DSL kernels", _ORIGIN),
    Patch(_MODULE, "JITPersistentCache._try_load_from_storage", around(_look)),
    Patch(_MODULE, "JITPersistentCache._try_export_to_storage", around(_export)),
    Patch(_MODULE, "JITPersistentCache._key_to_hash"),
    Patch(_MODULE, "JITPersistentCache.cache_path"),
)
