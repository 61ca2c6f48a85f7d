"""Records and serves the cubins of Humming, which vLLM and SGLang use for quantised weights."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Made, Request, version_of
from sgl_prebuilt.capture.values import captured, opaque, outline
from sgl_prebuilt.compilers.nvrtc import inputs
from sgl_prebuilt.compilers.nvrtc.inputs import KIND
from sgl_prebuilt.pack.artifacts import MACHINE
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_ORIGIN, _CUBIN = "Humming", "kernel.cubin"


def _compile(original: Callable[..., str], compiler: Any, *args: Any, **kwargs: Any) -> str:
    """Returns the cubin's path. Humming takes the newest NVRTC, so only `record` compares that."""
    (call := inspect.signature(original).bind(compiler, *args, **kwargs)).apply_defaults()
    request = _request(compiler, call.arguments)

    def load(found: Shipped) -> str | None:
        if not broker.context.serving and found.artifact.inputs[MACHINE] != compiler.signature():
            return None
        # A copy, since Humming writes further files beside it.
        (folder := broker.cache(KIND) / request.key).mkdir(parents=True, exist_ok=True)
        write_shared(folder / _CUBIN, found.read(_CUBIN), folder)
        return str(folder / _CUBIN)

    def collect(path: str) -> Made:
        facts = {**request.facts, MACHINE: compiler.signature()}
        return inputs.made(
            request, {_CUBIN: Path(path).read_bytes()}, inputs=facts, slot=request.key
        )

    def compile() -> str:
        return original(compiler, *args, **kwargs)

    return broker.provide(request, load, compile, collect, absorbs=["native"])


def _request(compiler: Any, call: dict[str, Any]) -> Request:
    flags = compiler.get_flags(call["sm_version"], call["disable_fast_math"])
    shims = list(getattr(compiler, "_STD_HEADER_SHIMS", {}).values())
    facts, obstacle = inputs.facts_of(
        [call["code"], *shims], (f for f in flags if f != "-no-cache")
    )
    after = call.get("postprocess_cubin")
    further = compiler.__name__, call["kernel_expr"], after, captured(after)
    facts |= {"what is asked for": opaque(outline(further))}
    name = next(iter(re.findall(r"\w+", call["kernel_expr"] or "")), "humming")
    packages = {"humming-kernels": version_of("humming-kernels", "humming")}
    named = KIND, name, _ORIGIN, facts, packages, ["humming", "nvrtc"], obstacle
    return Request(*named, gpus=inputs.gpus_in(flags), nature="a kernel of Humming")


_PARAMETERS = "code", "sm_version", "kernel_expr", "disable_fast_math"
_PATCH = Patch("humming.jit.compiler", "Compiler.compile", around(_compile), _PARAMETERS)
ADAPTER = Adapter(Request(KIND, "humming", _ORIGIN), lambda: [_PATCH])
