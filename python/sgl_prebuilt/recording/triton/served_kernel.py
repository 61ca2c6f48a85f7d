"""What a served launch returns, in place of Triton's CompiledKernel."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton

from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.runtime.grid_launch import Grid


class ServedKernel:
    """It can be launched with all of the kernel's arguments by position, as Triton's can.

    Such a launch keeps the constexprs and options of the first. Unlike Triton's, it is checked
    again, so other arguments get the variant that is valid for them.
    """

    #: Libraries that call `run` directly pass these back to it.
    function = packed_metadata = None

    def __init__(self, entry: Entry, function: Any, given: dict[str, Any]) -> None:
        self.name, self.n_regs, self.n_spills = entry.symbol, entry.registers, entry.stack // 4
        self.hash = entry.cubin  # libraries use it as a key, so it only has to be the variant's own
        self.metadata = SimpleNamespace(
            name=entry.symbol,
            shared=entry.dynamic_shared,
            num_warps=entry.threads // 32,
            num_stages=entry.options["stages"],
            num_ctas=entry.cluster[0],
        )
        self._function = function
        self._constexprs = {p.num: given[p.name] for p in function.params if p.is_constexpr}
        self._options = {n: value for n, value in given.items() if n not in function.arg_names}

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
        with _on_stream(stream):
            self._function.run(*values, grid=grid, warmup=False, **self._options)


def _on_stream(stream: int | None) -> Any:
    driver = triton.runtime.driver.active
    if stream is None or stream == driver.get_current_stream(driver.get_current_device()):
        return nullcontext()
    return torch.cuda.stream(
        torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    )
