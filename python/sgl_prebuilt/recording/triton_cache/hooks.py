"""Starts recording or serving Triton's stubs and `triton.compile`, once Triton is imported."""

import os
from functools import partial

from sgl_prebuilt.recording.artifacts.library import Library, cache_variable
from sgl_prebuilt.recording.compilers import once_imported
from sgl_prebuilt.recording.context import Context

library = Library("triton_cache")


def prepare(context: Context) -> dict[str, str]:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")  # noqa: PTH111 (never raises)
    return cache_variable(context, library.kind, "TRITON_CACHE_DIR", f"{home}/.triton/cache")


def start(context: Context) -> None:
    once_imported("triton", partial(_start, context))


def _start(context: Context) -> None:
    from sgl_prebuilt.recording.triton_cache import kernels, stubs

    library.add(context)
    if len(library.contexts) == 1:
        stubs.install(library)
        kernels.install(library)
