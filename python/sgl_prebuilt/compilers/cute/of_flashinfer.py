"""The shortcut for FlashInfer's cache of CuTe DSL kernels, whose own key holds paths."""

from collections.abc import Callable
from typing import Any

from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import captured, outline
from sgl_prebuilt.compilers.cute.objects import CachedObject
from sgl_prebuilt.compilers.cute.release import KIND

_MODULE, _ORIGIN = "flashinfer.jit.cute_dsl_core", "FlashInfer"


def _build_and_load(original: Callable[..., Any], spec: Any) -> Any:
    key = outline((spec.name, getattr(spec, "enable_tvm_ffi", True), spec.compile_fn))
    key += captured(spec.compile_fn, depth=2)
    kernel = CachedObject(spec.module_name, _ORIGIN, ("flashinfer-python", "flashinfer"), key)
    # Not in FlashInfer's own folder, which it clears when it finds a file that it did not write.
    usual, spec.object_path = spec.object_path, kernel.own_path
    try:
        if kernel.put_at(spec.object_path):
            return spec._load_from_disk()
    finally:
        spec.object_path = usual
    is_new, path = not spec.is_compiled, None
    kernel.start_tracing()
    try:
        result = original(spec)
        path = usual if is_new and spec.is_compiled else None
    finally:
        kernel.stop_tracing(path)
    return result


ADAPTER = if_it_fits(
    Request(KIND, "FlashInfer's CuTe DSL kernels", _ORIGIN),
    Patch(_MODULE, "JitSpecCuteDsl.build_and_load", around(_build_and_load)),
    Patch(_MODULE, "JitSpecCuteDsl._load_from_disk"),
    Patch(_MODULE, "JitSpecCuteDsl.is_compiled"),
)
