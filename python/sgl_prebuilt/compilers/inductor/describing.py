"""Names a graph, and says what its key was made from."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from sgl_prebuilt.capture.requests import Request, version_of
from sgl_prebuilt.compilers.inductor.eager import is_bare
from sgl_prebuilt.compilers.inductor.state import EVERYTHING, KIND, ORIGIN, state
from sgl_prebuilt.pack.manifest import digest

_LINE = re.compile(r"\[(\w+)\] (\w+)(?:\[(.*?)\])?: (.*)", re.DOTALL)
_TENSOR = re.compile(r"dtype=torch\.(\w+), shape=(?:torch\.Size\()?[\[(](.*?),?[\])]")
_SIZE = re.compile(r"[\d\s()*/+-]*([su]\d+[\d\s()*/+-]*)+")
_BUILDS = {"torch_version": "the build of torch", "system_info": "the build of Triton or CUDA"}
#: The values that a miss may quote. No secret looks like one.
_PUBLIC = re.compile(r"|True|False|None|-?\d{1,6}(\.\d{1,6})?|torch\.\w+|cpu|cuda(:\d+)?")
_TIMING = "max_autotune", "max_autotune_gemm", "benchmark_fusion"


def graph_request(key: str = "", for_cpu: bool = False) -> Request:
    """Whoever allows a graph's kernels to compile also allows the graph."""
    aliases = [EVERYTHING, *(["c++", "g++"] if for_cpu else ["triton_"])]
    request = Request(
        KIND, graph_name(), ORIGIN, {}, packages(), aliases, gpus=gpus(), given_key=key
    )
    return replace(request, fallback="running it eagerly") if is_bare(for_cpu) else request


def graph_name() -> str:
    """After the function that Dynamo has traced."""
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", None)
    return state.graph_name or f"{EVERYTHING}({traced[0].co_name if traced else 'graph'})"


def packages() -> dict[str, str]:
    names = ["torch", "triton"] if torch.utils._triton.has_triton_package() else ["torch"]
    return {name: version_of(name) for name in names}


def machine() -> dict[str, str]:
    return {"the GPU": torch.cuda.get_device_name()} if _has_gpu() else {}


def gpus() -> list[int]:
    if not _has_gpu():
        return []
    major, minor = torch.cuda.get_device_capability()
    return [10 * major + minor]


def _has_gpu() -> bool:
    """A process that was forked after CUDA had started cannot ask about it."""
    return torch.cuda.is_available() and not torch.cuda._is_in_bad_fork()


def hardware() -> dict[str, str]:
    """A part of a GPU, as MIG makes one, may have the name of the whole."""
    if not _has_gpu():
        return {}
    count = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    return {"the number of multiprocessors": str(count)}


def timing_option() -> str:
    """A setting with which Inductor times kernels in order to choose a graph's code."""
    config = torch._inductor.config
    return next((name for name in _TIMING if getattr(config, name)), "")


def shown(value: object) -> str:
    """A text may come from an environment variable, so it is stored as a digest."""
    text = str(value)
    is_public = _PUBLIC.fullmatch(text) and (not isinstance(value, str) or not text)
    return text if is_public else f"#{digest(text.encode(errors='replace'))[:24]}"


def outline(value: Any) -> str:
    """Of a graph's input."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return str(value) if isinstance(value, int | torch.SymInt) else type(value).__name__


def key_parts(debug_lines: Iterable[str]) -> dict[str, str]:
    """From the lines that Inductor logs for a key: `[hash] part[item]: value`."""
    parts = {}
    for found in filter(None, map(_LINE.fullmatch, debug_lines)):
        hashed, part, item, value = found.groups()
        plain = value if _PUBLIC.fullmatch(value) else f"#{hashed}"
        if part == "gm":
            parts["the graph"] = f"#{hashed}"
        elif part == "example_inputs":
            tensor = _TENSOR.search(value)
            size = value if _SIZE.fullmatch(value) else plain
            parts[f"input {item}"] = f"{tensor[1]}[{tensor[2]}]" if tensor else size
            parts[f"the layout or device of input {item}"] = f"#{hashed}" if tensor else "unset"
        elif part in _BUILDS:
            parts[_BUILDS[part]] = parts.get(_BUILDS[part], "#") + hashed
        else:
            name = f"config.{item}" if part == "inductor_config" else f"{part} {item or ''}".strip()
            parts[name] = plain
    return parts


def summary(parts: Mapping[str, str]) -> dict[str, str]:
    """Enough to choose the nearest recorded graph without opening them all."""
    inputs = [value for name, value in parts.items() if "input " in name]
    return {
        "the graph": parts.get("the graph", "#")[:25],
        "the inputs": f"#{digest(repr(inputs).encode())[:24]}",
        **machine(),
    }


def constants_of(graph: Any) -> str:
    """The tensors whose values a compiled graph holds."""
    tensors = (graph.constants or {}).values()
    return ", ".join(map(outline, tensors))
