"""Tells SGLang's piecewise compiler where Inductor's files are. It fails if they lie elsewhere."""

from collections.abc import Callable
from typing import Any

from sgl_prebuilt.capture.adapters import if_it_fits
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.compilers.inductor.state import KIND, SUBJECT


def _initialize(original: Callable[..., None], adaptor: Any, *args: Any, **kwargs: Any) -> None:
    original(adaptor, *args, **kwargs)
    adaptor.base_cache_dir = str(broker.cache(KIND))


_MODULE = "sglang.srt.compilation.compiler_interface"
ADAPTER = if_it_fits(
    SUBJECT, Patch(_MODULE, "InductorAdaptor.initialize_cache", around(_initialize))
)
