"""Chooses Triton's cache folder, through which compiled kernels are served."""

import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from sgl_prebuilt.capture.broker import broker

KIND = "triton_cache"


def variables() -> dict[str, str]:
    """A program that may still compile keeps its own."""
    keeps_its_own = broker.context.may_compile and _own_cache_is_writable()
    is_moved = broker.recording or (broker.is_in_use(KIND) and not keeps_its_own)
    return {"TRITON_CACHE_DIR": str(broker.cache(KIND))} if is_moved else {}


def isolate() -> None:
    """So that nothing old gets into a recording. A program may set the variable again later."""
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    if broker.recording and broker.is_in_use(KIND):
        knobs.cache.dir, knobs.cache.manager_class = str(broker.cache(KIND)), FileCacheManager


@cache
def ensure_writable() -> object:
    """For a miss in a process that has no run's folder. The result keeps a temporary one alive."""
    from triton import knobs

    if not broker.is_on or _own_cache_is_writable():
        return None
    folder = tempfile.TemporaryDirectory(prefix="sgl-prebuilt-triton-", ignore_cleanup_errors=True)
    knobs.cache.dir = folder.name
    return folder


def _own_cache_is_writable() -> bool:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 (never raises)
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache").absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)
