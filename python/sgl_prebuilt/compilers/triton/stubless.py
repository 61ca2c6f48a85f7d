"""Launches a kernel that Triton has just compiled through our own launcher.

Triton's own launcher is C code that it compiles with gcc. Its assembler comes with it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from triton.compiler import compiler
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from sgl_prebuilt import _launcher
from sgl_prebuilt.compilers.triton.served_kernel import on_stream
from sgl_prebuilt.pack.cubin import lay_out, parse_cubin, with_tritons_pointers
from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.recording.kernels.parameters import Param, expand
from sgl_prebuilt.runtime.device import load_entry
from sgl_prebuilt.runtime.nested import locate

_SYNONYMS = {"i1": "u1", "f32": "fp32"}
#: Before a kernel's own arguments: its function, two kinds of metadata, and two hooks.
_LEADING = 5


def load(kernel: Any) -> None:
    """In place of `CompiledKernel._init_handles`. With no `module`, Triton unloads nothing."""
    entry, ordinal = _entry(kernel), driver.active.get_current_device()
    if entry.dynamic_shared > (limit := compiler.max_shared_mem(ordinal)):
        raise OutOfResources(entry.dynamic_shared, limit, "shared memory")
    library = _launcher.load_library(kernel.kernel, kernel.name)
    handle = load_entry(entry, library, kernel.name, ordinal, is_triton=True)
    if entry.threads > (limit := _launcher.max_threads(handle)):
        raise OutOfResources(entry.threads, limit, "threads")
    positions, gatherers = locate(entry, list(map(str, kernel.src.signature)))

    def run(x: int, y: int, z: int, stream: int, *others: Any) -> None:
        values = others[_LEADING:]
        for gather in gatherers:
            values += gather(values)
        with on_stream(stream):
            _launcher.launch(handle, (x, y, z), values, positions)

    kernel.function, kernel._run = _launcher.current_function(handle), run
    kernel.n_regs, kernel.n_spills, kernel.n_max_threads = entry.registers, entry.stack // 4, limit


def _entry(kernel: Any) -> Entry:
    metadata = kernel.metadata
    function, scratch = (
        parse_cubin(kernel.kernel).functions[metadata.name],
        metadata.global_scratch_size,
    )
    params, descriptors = expand(list(_params(kernel.src.signature)), metadata)
    return Entry(
        cubin="",
        sha256="",
        symbol=metadata.name,
        params=tuple(lay_out(with_tritons_pointers(params, function, scratch), function)),
        constants={},
        options={},
        threads=32 * metadata.num_warps,
        static_shared=function.static_shared,
        dynamic_shared=metadata.shared,
        registers=function.registers,
        stack=function.stack,
        pdl=metadata.launch_pdl,
        requires=("cooperative",) if metadata.launch_cooperative_grid else (),
        cluster=(metadata.num_ctas, 1, 1),
        scratch=scratch,
        descriptors=descriptors,
    )


def _params(signature: Mapping[Any, Any]) -> Iterator[Param]:
    """Triton has chosen this kernel for the arguments, so their types need no second check."""
    for name, kind in signature.items():
        if isinstance(kind, tuple):
            yield from _params({f"{name}.{index}": item for index, item in enumerate(kind)})
        elif kind != "constexpr":
            yield str(name), "*void" if kind[0] == "*" else _SYNONYMS.get(kind, kind), 1
