"""Records and serves CuTe DSL's lowering of a traced function to host code and a cubin.

The key is the traced code itself, so it is complete whatever the program's Python has read.
"""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around, unwrapping
from sgl_prebuilt.capture.requests import Made, Request
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.cute.release import (
    EVERYTHING,
    KIND,
    ORIGIN,
    flavour,
    is_private,
    packages,
)
from sgl_prebuilt.recording.artifacts.shipped import Shipped

_FILE = "lowered.mlirbc"
#: The DSL appends the arguments to a function's name.
_FUNCTION = re.compile(r"func\.func @\"?cutlass_(\w+?)(?:_object_at|_Tensor|_Fake|_Ptr|_\d|\W)")
_LIBRARIES = re.compile(r"(?<=link-libraries=)('[^']*'|[^ }]*)")
_DUMPING = re.compile(r"(dump-\w+-path|keep-\w+|flatten-locs-output-json-path)=(?!false|''|[ }])")


def _lower(
    original: Callable[..., Any],
    compiler: Any,
    module: Any,
    pipeline: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In place. The hook that adds tvm-ffi's checks of the arguments runs anew each time."""
    request, hook = _request(module, pipeline), compiler._post_compile_hook

    def compile() -> Any:
        compiler._post_compile_hook = None
        try:
            return original(compiler, module, pipeline, *args, **kwargs) or module
        finally:
            compiler._post_compile_hook = hook

    def collect(lowered: Any) -> Made:
        data = b"" if request.obstacle else _without_locations(lowered)
        if obstacle := request.obstacle or (is_private(data) and "its code holds a private path"):
            return request.refused(obstacle)
        return request.made({_FILE: data})

    result = broker.provide(request, lambda found: _fill(module, found), compile, collect)
    if hook:
        hook(result)
    return result


def _request(module: Any, pipeline: str) -> Request:
    has_lines = bool(re.search(r"(line-?info|debug-info)\w*=(true|1)", pipeline))
    text = module.operation.get_asm(enable_debug_info=has_lines)
    facts = {"the traced code": opaque(text), **flavour()}
    facts["the options"] = opaque(_LIBRARIES.sub(_contents, pipeline))
    facts["the GPU"] = " ".join(sorted(set(re.findall(r"\bsm_\w+", pipeline))))
    obstacle = "it is asked to keep its PTX, cubin or SASS" if _DUMPING.search(pipeline) else ""
    name = next(iter(_FUNCTION.findall(text)), "kernel").strip("_")
    name = re.sub(r"^call_+[a-z\d_]*(?=[A-Z])", "", name)[:80]  # a callable object's class
    gpus = sorted({*map(int, re.findall(r"\d+", facts["the GPU"]))})
    named = KIND, name, ORIGIN, facts, packages(), [EVERYTHING], obstacle
    return Request(*named, gpus=gpus, nature="a CuTe DSL kernel")


def _contents(libraries: re.Match[str]) -> str:
    files = map(Path, filter(None, libraries[0].strip("'").split(",")))
    return ",".join(opaque(file.read_bytes()) if file.is_file() else "" for file in files)


def _without_locations(module: Any) -> bytes:
    """They are the paths and lines of the traced source."""
    plain = type(module).parse(module.operation.get_asm(enable_debug_info=False), module.context)
    plain.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def _fill(module: Any, found: Shipped) -> Any:
    """Its callers go on with the module that they passed."""
    lowered = type(module).parse(found.read(_FILE), module.context)
    for step in list(module.body.operations):
        step.operation.erase()
    for step in list(lowered.body.operations):
        module.body.append(step)
    own, recorded = module.operation.attributes, lowered.operation.attributes
    for name in _names(own):
        del own[name]
    for name in _names(recorded):
        own[name] = recorded[name]
    return module


def _names(attributes: Any) -> list[str]:
    return [attributes[index].name for index in range(len(attributes))]


_COMPILER, _DSL = "cutlass.base_dsl.compiler", "cutlass.base_dsl.dsl"
ADAPTER = Adapter(
    Request(KIND, EVERYTHING, ORIGIN),
    lambda: [
        Patch(_COMPILER, "Compiler.compile", around(_lower), ["module", "pipeline"]),
        Patch(_COMPILER, "PostCompileHookContext"),
        Patch("cutlass.base_dsl.version_info", "CUDA_VERSION"),
        Patch(_DSL, "BaseDSL.compile_and_cache", around(unwrapping)),
    ],
    {"cutlass": ((4, 6), (4, 9))},
    entrance=Patch(_DSL, "BaseDSL.compile_and_cache"),
)
