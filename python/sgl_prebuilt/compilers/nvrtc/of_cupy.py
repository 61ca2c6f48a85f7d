"""Records and serves what CuPy compiles: its own kernels, and a program's raw ones."""

import json
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.nvrtc import inputs
from sgl_prebuilt.compilers.nvrtc.inputs import KIND
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_MODULE, _ORIGIN = "cupy.cuda.compiler", "CuPy"
_CODE, _NAMES = "code", "names.json"
_KERNEL = re.compile(r"__global__\s+(?:\w+\s*\(.*?\)\s*)?void\s+(?:__\w+\(.*?\)\s*)?(\w+)")
Compiled = tuple[bytes, dict[str, str] | None]


def _create(
    original: Callable[..., None],
    program: Any,
    src: Any,
    name: Any = "default_program",
    headers: Any = (),
    include_names: Any = (),
    *args: Any,
    **kwargs: Any,
) -> None:
    # The name is a temporary path, which assertions and debug information would hold.
    name = Path(name).name if isinstance(name, str) and broker.recording else name
    original(program, src, name, headers, include_names, *args, **kwargs)
    program.given_headers = repr([headers, include_names])


def _compile(
    original: Callable[..., Compiled], program: Any, options: Any = (), *args: Any, **kwargs: Any
) -> Compiled:
    def load(found: Shipped) -> Compiled:
        return found.read(_CODE), json.loads(found.read(_NAMES))

    def collect(result: Compiled) -> Made:
        return inputs.made(request, {_CODE: result[0], _NAMES: json.dumps(result[1]).encode()})

    def compile() -> Compiled:
        return original(program, options, *args, **kwargs)

    if not program.src:  # CuPy only asks for NVRTC's version, for the keys of its own cache
        return compile()
    request = _request(program, list(map(str, options)))
    return broker.provide(request, load, compile, collect)


def _request(program: Any, options: list[str]) -> Request:
    compiler = sys.modules[_MODULE]
    package = Path(str(compiler.__file__)).parents[1]
    facts, obstacle = inputs.facts_of([program.src], options, pinned=package)
    further = program.method, list(program.name_expressions or ()), program.given_headers
    facts |= {"what is asked for": opaque(repr(further))}
    facts |= {"NVRTC's version": ".".join(map(str, compiler.nvrtc.getVersion()))}
    name = next(iter(_KERNEL.findall(program.src)), "cupy")
    named = KIND, name, _ORIGIN, facts, _packages(), ["cupy", "nvrtc"], obstacle
    return Request(*named, gpus=inputs.gpus_in(options), nature="a CuPy kernel")


@cache
def _packages() -> dict[str, str]:
    """Its distribution is named after the CUDA release, as cupy-cuda13x is."""
    site = Path(str(sys.modules[_MODULE].__file__)).parents[2]
    found = map(metadata.Distribution.at, site.glob("cupy*.dist-info"))
    return {distribution.name: distribution.version for distribution in found}


ADAPTER = Adapter(
    Request(KIND, "cupy", _ORIGIN),
    lambda: [
        Patch(_MODULE, "_NVRTCProgram.__init__", around(_create), ["headers", "include_names"]),
        Patch(_MODULE, "_NVRTCProgram.compile", around(_compile), ["options"]),
    ],
    entrance=Patch(_MODULE, "_compile_module_with_cache"),
)
