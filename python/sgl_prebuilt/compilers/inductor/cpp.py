"""Makes Inductor's C++ code servable as native modules, on any CPU that has its instructions.

The code of a graph is written for one width of vector and one number of threads, and torch's key
has neither. So an entry with such code says what it was made for.
"""

import os
import platform
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import config, cpu_vec_isa

from sgl_prebuilt.capture import variables
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import differences
from sgl_prebuilt.capture.patches import Patch, around, switched_off
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.inductor.describing import graph_request, packages
from sgl_prebuilt.compilers.inductor.state import KIND, is_in_use

_INSTRUCTIONS, _THREADS = "the CPU's instruction set", "the number of CPU threads"
_NAME = "vector instructions"
#: Debug information and assertions would name the folders of the run and of torch.
_WITHOUT_PATHS = """-g0 -Wno-builtin-macro-redefined '-D__FILE__="inductor"'"""
_FOR_THE_CPU = re.compile(r"async_compile\.cpp|CppWrapperCodeCache|torch\.ops\.(mkl|onednn)")


def cpu_facts(code: str) -> dict[str, str]:
    """What the Python that Inductor wrote for a graph was made for. Empty if any CPU will do."""
    if not _FOR_THE_CPU.search(code):
        return {}
    # One thread gets a plain loop, so code with no pragma may still depend on their number.
    return {_INSTRUCTIONS: _instructions(), _THREADS: _threads()}


def cpu_changes(recorded: Mapping[str, str]) -> list[str]:
    if _INSTRUCTIONS not in recorded:
        return []
    now = {_INSTRUCTIONS: _instructions(), _THREADS: _threads()}
    return differences(now, {name: recorded[name] for name in now})


def _instructions() -> str:
    chosen = cpu_vec_isa.pick_vec_isa()
    return f"{chosen} ({chosen.build_arch_flags()})" if chosen else "scalar"


def _threads() -> str:
    if config.cpp.dynamic_threads:
        return "any"
    return str(config.cpp.threads if config.cpp.threads > 0 else torch.get_num_threads())


def _check_build(original: Callable[..., bool], isa: Any, *args: Any, **kwargs: Any) -> bool:
    """Torch has asked the CPU, and now compiles a test. The recording has shown what it builds."""
    if broker.context.serving and (usable := _recorded_and_usable()):
        flags = set(isa._arch_flags.split())
        return any(name == str(isa) and flags <= recorded for name, recorded in usable)
    with broker.compiling(graph_request(), absorbs=["native"]):
        return original(isa, *args, **kwargs)


def _recorded_and_usable() -> list[tuple[str, set[str]]]:
    """Each instruction set with its flags. A better CPU is served with a lesser one's code."""
    present = {"scalar", *cpu_vec_isa.x86_isa_checker()}
    wanted, usable = os.environ.get("ATEN_CPU_CAPABILITY", ""), []
    for found in broker.shelves.named(KIND, _NAME):
        name, _, flags = found.artifact.inputs[_INSTRUCTIONS].removesuffix(")").partition(" (")
        is_present = platform.machine() != "x86_64" or present.issuperset(name.split())
        usable += [(name, set(flags.split()))] if is_present and wanted in name else []
    return usable


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its arguments include the sources."""
    if broker.recording:  # with an origin of its own, since it is no part of one graph
        request = Request(KIND, _NAME, "the CPU", {_INSTRUCTIONS: _instructions()}, packages())
        broker.keep(request.made({}), KIND)
    return original(*map(_movable, args), **{name: _movable(v) for name, v in kwargs.items()})


def _movable(code: Any) -> Any:
    """A wrapper for the GPU names its cubins by their paths, which differ in each run."""
    if not isinstance(code, str):
        return code
    folder = re.escape(broker.context.folder)
    code = re.sub(rf"(?m)^\s*(//|#) (kernel path: {folder}|Original path: ).*", "", code)
    return re.sub(f'"{folder}/', f'std::string(std::getenv("{variables.FOLDER}")) + "/', code)


def _command(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Without the instructions that only this CPU may have. Torch's AVX-512 code needs F16C too."""
    command = original(*args, **kwargs)
    command = command.replace(" -march=native", " -mf16c" if " -mavx" in command else "")
    return f"{command} {_WITHOUT_PATHS}"


def _add_stubs(original: Callable[..., None], folders: list[str]) -> None:
    """Torch searches the toolkit for its libraries, and so has other flags where there is none."""
    home = os.environ.get("CUDA_HOME")
    folders += [f"{folder}/stubs" for folder in folders if home and folder.startswith(home)]


def _is_recorded() -> bool:
    return is_in_use() and (broker.recording or bool(broker.shelves.named(KIND, _NAME)))


_CODECACHE = "torch._inductor.codecache"
PATCHES = [
    Patch(module, name, make, when=_is_recorded)
    for module, name, make in (
        ("torch._inductor.cpu_vec_isa", "VecISA.check_build", around(_check_build)),
        ("torch._inductor.cpp_builder", "CppBuilder.get_command_line", around(_command)),
        ("torch._inductor.cpp_builder", "_transform_cuda_paths", around(_add_stubs)),
        (_CODECACHE, "CppCodeCache.load_async", around(_load)),
        # It takes a compiler to find a precompiled header again.
        (_CODECACHE, "_precompile_header", switched_off),
    )
]
