"""The adapter for launches of `@triton.jit` functions, which are served by best fit."""

from importlib import import_module

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.recording.sections import KERNELS, NEWEST_TRITON, OLDEST_TRITON

TESTED = {"triton": (OLDEST_TRITON, NEWEST_TRITON)}


def _patches() -> list[Patch]:
    from sgl_prebuilt.compilers.triton import lazy_driver, playback

    if broker.context.serving:  # now, so that the lack of torch makes the adapter step aside
        import_module("sgl_prebuilt.compilers.triton.launcher")
    return [*playback.PATCHES, *lazy_driver.PATCHES]


ADAPTER = Adapter(
    Request(KERNELS, "@triton.jit", "Triton", aliases=["triton"]),
    _patches,
    TESTED,
    entrance=Patch("triton.runtime.jit", "JITFunction.run"),
    refusals="triton_cache",
)
