"""What a served launch returns, in place of Triton's CompiledKernel."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NoReturn

import torch
import triton
from triton.compiler import make_backend

from sgl_prebuilt import _launcher
from sgl_prebuilt.compilers.triton.served_metadata import not_in_a_pack, served_metadata
from sgl_prebuilt.recording.kernels.ast_source import ast_source
from sgl_prebuilt.recording.kernels.fit import Candidate
from sgl_prebuilt.recording.kernels.section import ALIGNED, Specialisation
from sgl_prebuilt.runtime import nested
from sgl_prebuilt.runtime.device import Device
from sgl_prebuilt.runtime.grid_launch import Grid, Selection


class ServedKernel:
    """Its attributes describe the variant that was launched, which may be a general one.

    It can be launched with all of the kernel's arguments by position, as Triton's can. Such a
    launch keeps the constexprs and options of the first. Unlike Triton's, it is checked again, so
    other arguments get the variant that is valid for them.
    """

    def __init__(
        self,
        device: Device,
        selection: Selection,
        launch: Specialisation,
        function: Any,
        given: dict[str, Any],
    ) -> None:
        entry = self._entry = selection.entry
        self.name, self.n_regs, self.n_spills = entry.symbol, entry.registers, entry.stack // 4
        self.hash = entry.cubin  # libraries use it as a key, so it only has to be the variant's own
        self._device, self._handle, self._function = device, selection.handle, function
        # A pack of format 2 does not say what a variant serves, and serves only its own launch.
        self._variant = Candidate.from_json(entry.serves) if entry.serves else Candidate(launch)
        # `given` is not kept, since that would keep its tensors alive.
        constants = self._variant.assumed.constants
        self._constants = {n: value for n, value in nested.items(given) if n in constants}
        self._constexprs = {p.num: given[p.name] for p in function.params if p.is_constexpr}
        self._options = {n: value for n, value in given.items() if n not in function.arg_names}

    @property
    def function(self) -> int:
        return _launcher.current_function(self._handle)

    @property
    def module(self) -> int:
        return _launcher.current_module(self._handle)

    @cached_property
    def n_max_threads(self) -> int:
        return _launcher.max_threads(self._handle)

    @cached_property
    def kernel(self) -> bytes:
        return self._device.cubin(self._entry)

    @cached_property
    def metadata(self) -> Any:
        stated = self._variant.assumed.options
        # A recording names libraries by their contents, and Triton by their paths.
        options = stated | {"extern_libs": self._options.get("extern_libs")}
        return served_metadata(self._entry, self._device.target, options, self.hash)

    @cached_property
    def packed_metadata(self) -> Any:
        return make_backend(self.metadata.target).pack_metadata(self.metadata)

    @cached_property
    def src(self) -> Any:
        params = [
            (name, kind.removesuffix(ALIGNED).replace("*const ", "*"), 16 if ALIGNED in kind else 1)
            for name, kind in self._variant.assumed.params.items()
        ]
        shape = {"tuples": self._entry.tuples, "varied": self._variant.varied}
        return ast_source(self._function, {"params": params, "constants": self._constants, **shape})

    def __getattr__(self, name: str) -> NoReturn:
        raise not_in_a_pack(name)

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        def launch(*args: Any, stream: int | None = None) -> None:
            self._launch(grid, stream, args)

        return launch

    def run(self, x: int, y: int, z: int, stream: int, *others: Any) -> None:
        self._launch((x, y, z), stream, others[5:])  # after the function, metadata and hooks

    def launch_metadata(self, *_: Any) -> None:
        return None

    def _init_handles(self) -> None:
        """Programs call this to have n_regs filled in, which it already is."""

    def _launch(self, grid: Grid, stream: int | None, args: tuple[Any, ...]) -> None:
        if len(args) != len(names := self._function.arg_names):
            raise TypeError(
                f"{self.name} takes ({', '.join(names)}), but got {len(args)} arguments"
            )
        values = [self._constexprs.get(index, value) for index, value in enumerate(args)]
        with on_stream(stream):
            self._function.run(*values, grid=grid, warmup=False, **self._options)


def on_stream(stream: int | None) -> Any:
    driver = triton.runtime.driver.active
    if stream is None or stream == driver.get_current_stream(driver.get_current_device()):
        return nullcontext()
    return torch.cuda.stream(
        torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    )
