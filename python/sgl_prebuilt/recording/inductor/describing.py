"""Names a graph, and says what its key was made from."""

import re
from collections.abc import Iterable

import torch

from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.artifacts.library import version_of
from sgl_prebuilt.recording.inductor.state import EVERYTHING

_LINE = re.compile(r"\[(\w+)\] (\w+)(?:\[(.*?)\])?: (.*)", re.DOTALL)
_TENSOR = re.compile(r"dtype=torch\.(\w+), shape=(?:torch\.Size\()?[\[(](.*?),?[\])]")
#: The parts of a key that `machine` and `packages` put more plainly.
_RESTATED = ("torch_version", "system_info")


def graph_name() -> str:
    """After the function that Dynamo has traced."""
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", None)
    return f"{EVERYTHING}({traced[0].co_name if traced else 'graph'})"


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


def key_parts(debug_lines: Iterable[str], with_builds: bool = False) -> dict[str, str]:
    """From the lines that Inductor logs for a key: `[hash] part[item]: value`."""
    parts = {}
    for found in filter(None, map(_LINE.fullmatch, debug_lines)):
        hashed, part, item, value = found.groups()
        if part == "gm":
            parts["the graph"] = f"#{hashed}"
        elif part == "example_inputs":
            tensor = _TENSOR.search(value)
            parts[f"input {item}"] = f"{tensor[1]}[{tensor[2]}]" if tensor else value
            parts[f"the layout or device of input {item}"] = f"#{hashed}" if tensor else "unset"
        elif part in _RESTATED:
            if with_builds:
                build = "torch" if part == "torch_version" else "Triton or CUDA"
                parts[f"the build of {build}"] = parts.get(f"the build of {build}", "#") + hashed
        else:
            name = f"config.{item}" if part == "inductor_config" else f"{part} {item or ''}".strip()
            parts[name] = f"#{hashed}" if " at 0x" in value else value
    return parts


def summary(debug_lines: Iterable[str]) -> dict[str, str]:
    """Enough to choose the nearest recorded graph without opening them all."""
    parts = key_parts(debug_lines)
    inputs = [value for name, value in parts.items() if "input " in name]
    return {
        "the graph": parts.get("the graph", "#")[:25],
        "the inputs": f"#{digest(repr(inputs).encode())[:24]}",
        **machine(),
    }
