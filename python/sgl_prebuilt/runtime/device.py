"""A pack on one GPU: picks the target, and loads each variant when it is first wanted."""

import sys
import threading
from typing import NamedTuple

from sgl_prebuilt import _launcher
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.machine import gpus, require_driver, require_target
from sgl_prebuilt.pack.manifest import HIDDEN, SCRATCH, TENSOR_MAP, Entry, Param, Unit
from sgl_prebuilt.pack.reader import Pack, installed_pack
from sgl_prebuilt.runtime.tensor_map import TensorMapFields
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

Argument = Layout | TensorMapFields | int | float | None
#: One step of a plan: the variant's handle, the grid, the arguments by name, and `pdl`.
Launch = tuple[object, tuple[int, ...], dict[str, Argument], bool | None]

_DTYPES = {f"*{name}": dtype for dtype, name in TYPE_NAMES.items()}
#: Param::Kind in the launcher. A number's kind is the first letter of its type.
_KINDS = {TENSOR_MAP: "m", SCRATCH: "s", HIDDEN: "n"}


class LoadedVariant(NamedTuple):
    handle: object
    threads: int
    #: The integer constants that it was compiled with for this target.
    constants: dict[str, int]

    def launch(
        self,
        grid: tuple[int, ...],
        /,
        *,
        pdl: bool | None = None,
        **arguments: Argument,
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
        self._variants: dict[tuple[str, str], LoadedVariant] = {}
        self._shipped: dict[tuple[str, str], list[int]] = {}
        self._loading = threading.Lock()

    def variant(self, kernel: str, name: str) -> LoadedVariant:
        if found := self._variants.get((kernel, name)):
            return found
        with self._loading:
            if (kernel, name) not in self._variants:
                self._variants[kernel, name] = self._load(kernel, name)
            return self._variants[kernel, name]

    def shipped(self, kernel: str, constant: str) -> list[int]:
        """An integer constant's values among the kernel's variants, in ascending order."""
        key = kernel, constant
        if key not in self._shipped:
            values = {entry.constants[constant] for entry in self.unit(kernel).variants.values()}
            self._shipped[key] = sorted(value for value in values if isinstance(value, int))
        return self._shipped[key]

    def unit(self, kernel: str) -> Unit:
        """The kernel for this GPU's target. Variants that this GPU cannot run are excluded."""
        if kernel not in self._units:
            self._require_kernel(kernel)
            unit = self._pack.unit(kernel, self.target.name)
            reasons = {name: self._obstacle(entry) for name, entry in unit.variants.items()}
            self._units[kernel] = unit.excluding({name: r for name, r in reasons.items() if r})
        return self._units[kernel]

    def cubin(self, entry: Entry) -> bytes:
        return self._pack.cubin(entry)

    def _require_kernel(self, kernel: str) -> None:
        kernels, absent = (
            self._pack.manifest.kernels,
            f"{self._pack} has no {kernel} for {self.gpu}",
        )
        if kernel not in kernels:
            raise UnsupportedError(f"{absent}; its kernels are {', '.join(kernels)}")
        if self.target.name not in kernels[kernel]:
            raise UnsupportedError(f"{absent}; it ships for {', '.join(kernels[kernel])}")

    def _obstacle(self, entry: Entry) -> str | None:
        if entry.shared > self.gpu.max_shared:
            return (
                f"it needs {entry.shared} bytes of shared memory, "
                f"and this GPU has {self.gpu.max_shared}"
            )
        if "exact_chip" in entry.requires and self.gpu.capability != self.target.capability:
            return (
                f"its source asks which GPU it is compiled for, so its {self.target.name} code "
                f"does not serve sm_{self.gpu.capability}; build with --archs {self.gpu.capability}"
            )
        return None

    def _load(self, kernel: str, variant: str) -> LoadedVariant:
        entry = self._entry(kernel, variant)
        if entry.cubin not in self._libraries:
            cubin = self._pack.cubin(entry)
            self._libraries[entry.cubin] = _launcher.load_library(cubin, entry.cubin)
        library, is_triton = self._libraries[entry.cubin], self.unit(kernel).language == "triton"
        handle = load_entry(entry, library, f"{kernel}/{variant}", self.gpu.ordinal, is_triton)
        integers = {name: n for name, n in entry.constants.items() if isinstance(n, int)}
        return LoadedVariant(handle, entry.threads, integers)

    def _entry(self, kernel: str, variant: str) -> Entry:
        manifest, target = self._pack.manifest, self.target.name
        absent = f"{self._pack} has no {kernel}/{variant} for {self.gpu}"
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


def load_entry(entry: Entry, library: object, label: str, ordinal: int, is_triton: bool) -> object:
    """The launcher's handle. Triton's grids count clusters, and not blocks."""
    shape = entry.threads, entry.dynamic_shared, entry.cluster, is_triton
    settings = *shape, "cooperative" in entry.requires, entry.pdl, entry.scratch
    params = tuple(map(_native_param, entry.params))
    return _launcher.load_variant(library, entry.symbol, label, ordinal, settings, params)


def _native_param(param: Param) -> tuple[str, str, int, int, int, object]:
    kind = "p" if param.type.startswith("*") else _KINDS.get(param.type, param.type[0])
    name = sys.intern(param.name)  # as a plan's keywords are, which makes finding them quick
    return name, kind, param.bits, param.divisor, param.offset, _DTYPES.get(param.type)
