"""A pack on one GPU: picks the target, and loads each variant when it is first wanted."""

import threading
from typing import NamedTuple

from sgl_prebuilt import _launcher
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.machine import gpus, require_driver, require_target
from sgl_prebuilt.pack.manifest import ASKS_TARGET, Constant, Entry, Param, Unit
from sgl_prebuilt.pack.reader import Pack, installed_pack
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

Argument = Layout | int | float | None
Launch = tuple[object, tuple[int, ...], tuple[Argument, ...], bool | None]
Plan = tuple[Launch, ...]

_DTYPES = {f"*{name}": dtype for dtype, name in TYPE_NAMES.items()}


class Function(NamedTuple):
    """A variant that is ready to launch."""

    handle: object
    threads: int
    #: The integer constants that it was compiled with for this target.
    constants: dict[str, int]

    def launch(
        self, grid: tuple[int, ...], *arguments: Argument, pdl: bool | None = None
    ) -> Launch:
        """One step of a plan. PDL is on where the variant has it, unless `pdl` is False."""
        return self.handle, grid, arguments, pdl


class Device:
    def __init__(self, pack: Pack, ordinal: int) -> None:
        require_driver(pack.manifest)
        self.gpu = gpus()[ordinal]
        self.target = require_target(pack.manifest, self.gpu)
        self._pack = pack
        self._units: dict[str, Unit] = {}
        self._libraries: dict[str, object] = {}
        self._functions: dict[tuple[str, str], Function] = {}
        self._loading = threading.Lock()

    def function(self, kernel: str, variant: str) -> Function:
        key = kernel, variant
        if key not in self._functions:
            with self._loading:
                if key not in self._functions:
                    self._functions[key] = self._load(kernel, variant)
        return self._functions[key]

    def unit(self, kernel: str) -> Unit:
        """The kernel for this GPU's target. Variants that this GPU cannot run are excluded."""
        if kernel not in self._units:
            unit = self._pack.unit(kernel, self.target.name)
            reasons = {name: self._obstacle(entry) for name, entry in unit.variants.items()}
            self._units[kernel] = unit.excluding({name: r for name, r in reasons.items() if r})
        return self._units[kernel]

    def _obstacle(self, entry: Entry) -> str | None:
        if entry.shared > self.gpu.max_shared:
            return (
                f"it needs {entry.shared} bytes of shared memory, "
                f"and this GPU has {self.gpu.max_shared}"
            )
        if entry.options.get(ASKS_TARGET) and self.gpu.capability != self.target.capability:
            return (
                f"its source asks which GPU it is compiled for, so its {self.target.name} code "
                f"does not serve sm_{self.gpu.capability}; build with --archs {self.gpu.capability}"
            )
        return None

    def _load(self, kernel: str, variant: str) -> Function:
        entry = self._entry(kernel, variant)
        if entry.cubin not in self._libraries:
            cubin = self._pack.cubin(entry)
            self._libraries[entry.cubin] = _launcher.load_library(cubin, entry.cubin)
        handle = _launcher.load_function(
            self._libraries[entry.cubin],
            entry.symbol,
            f"{kernel}/{variant}",
            self.gpu.ordinal,
            entry.threads,
            entry.dynamic_shared,
            entry.pdl,
            tuple(map(_native_param, entry.params)),
        )
        return Function(handle, entry.threads, _integers(entry.constants))

    def _entry(self, kernel: str, variant: str) -> Entry:
        manifest, target = self._pack.manifest, self.target.name
        absent = f"{self._pack} has no {kernel}/{variant} for {self.gpu}"
        if kernel not in manifest.kernels:
            raise UnsupportedError(f"{absent}; its kernels are {', '.join(manifest.kernels)}")
        if target not in manifest.kernels[kernel]:
            raise UnsupportedError(f"{absent}; it ships for {', '.join(manifest.kernels[kernel])}")
        unit = self.unit(kernel)
        if variant in unit.excluded:
            units = {other: self._pack.unit(kernel, other) for other in manifest.kernels[kernel]}
            having = ", ".join(name for name, other in units.items() if variant in other.variants)
            raise UnsupportedError(
                f"{absent}: {unit.excluded[variant]}. It ships for {having or 'no target'}"
            )
        if variant not in unit.variants:
            raise UnsupportedError(f"{absent}; {target} has {', '.join(unit.variants)}")
        return unit.variants[variant]


class Devices(dict[int, Device]):
    """A pack on each GPU that has wanted it, by ordinal."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack

    def __missing__(self, ordinal: int) -> Device:
        # Threads that race here all get the first one's, which functools.cache does not promise.
        return self.setdefault(ordinal, Device(self.pack, ordinal))


_installed: list[Devices] = []


def installed_device(ordinal: int) -> Device:
    """This wheel's own pack on a GPU."""
    if not _installed:
        _installed.append(Devices(installed_pack()))  # threads that race all use the first
    return _installed[0][ordinal]


def _native_param(param: Param) -> tuple[str, str, int, int, object]:
    kind = param.type[0].replace("*", "p")  # or i, u, f, or h for hidden
    return param.name, kind, param.bits, param.divisor, _DTYPES.get(param.type)


def _integers(constants: dict[str, Constant]) -> dict[str, int]:
    return {name: value for name, value in constants.items() if isinstance(value, int)}
