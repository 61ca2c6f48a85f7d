"""The kernels of any pack, launched as Triton's are: `kernel[grid](args)`."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.pack.manifest import Unit
from sgl_prebuilt.runtime import nested, variant_fit
from sgl_prebuilt.runtime.device import Devices
from sgl_prebuilt.runtime.grid_launch import Grid, GridLauncher, Selection, load
from sgl_prebuilt.runtime.heuristics import load_rule

_MAX_LISTED = 12


def load_kernels(location: str | os.PathLike[str]) -> "Kernels":
    """The kernels of a package (by its folder or its `__file__`), a wheel, or a pack's folder."""
    return Kernels(Devices(open_pack(Path(location))))


class Kernels:
    """A pack's kernels, as attributes or by name. Code is loaded at a variant's first launch."""

    def __init__(self, devices: Devices) -> None:
        self._pack = devices.pack
        self._kernels = {name: Kernel(devices, name) for name in devices.pack.manifest.kernels}
        vars(self).update({**self._kernels, **vars(self)})

    def __getitem__(self, name: str) -> "Kernel":
        return self._kernels[name]

    def __getattr__(self, name: str) -> "Kernel":
        known = ", ".join(vars(self).get("_kernels", ()))
        raise AttributeError(f"there is no kernel {name!r}; there are {known}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __repr__(self) -> str:
        return f"<kernels of {self._pack}: {', '.join(self)}>"


class Kernel:
    def __init__(self, devices: Devices, name: str) -> None:
        self._devices, self._name = devices, name

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        """`grid` is up to three block counts, or a function of the arguments and constants."""

        @_outside_compiled_graphs
        def launch(*args: Any, **kwargs: Any) -> None:
            launcher = self._launcher
            if launcher.heuristics:
                launcher.apply_heuristics(args, kwargs)
            launcher.launch(grid, args, kwargs)

        return launch

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"a kernel needs a grid: {self._name}[(blocks,)](...)")

    def __repr__(self) -> str:
        return f"<kernel {self._name} of {self._devices.pack}>"

    @cached_property
    def _launcher(self) -> "_DeclaredLauncher":
        return _DeclaredLauncher(self._devices, self._name)


def _outside_compiled_graphs(function: Callable[..., None]) -> Callable[..., None]:
    # Dynamo cannot see what a launch writes to, so it has to break its graph there.
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    return function


class _DeclaredLauncher(GridLauncher):
    def __init__(self, devices: Devices, name: str) -> None:
        self._devices = devices
        pack = devices.pack
        units = [pack.unit(name, target) for target in pack.manifest.targets]
        entries = [entry for unit in units for entry in unit.variants.values()]
        constants = {constant.partition(".")[0] for e in entries for constant in e.constants}
        described = max(units, key=lambda unit: len(unit.variants))
        super().__init__(name, _arguments(described), described.defaults, constants)
        self._known = {*self._arguments, *constants, *variant_fit.LAUNCH_OPTIONS}
        self.heuristics = [(name, load_rule(source)) for name, source in described.heuristics]

    def apply_heuristics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, rule in self.heuristics:
            kwargs[name] = rule(dict(zip(self._arguments, args, strict=False)) | kwargs)

    def select(self, given: dict[str, Any]) -> Selection:
        if unknown := given.keys() - self._known:
            takes = ", ".join(self._arguments)
            raise TypeError(f"{self._name} has no argument {min(unknown)}; it takes ({takes})")
        device = self._devices[self._device_of(given)]
        unit = device.unit(self._name)
        flat = dict(nested.items(given))
        misfits = {name: variant_fit.misfit(entry, flat) for name, entry in unit.variants.items()}
        fitting = {name: unit.variants[name] for name, why in misfits.items() if why is None}
        if not fitting:
            reasons = [f"{name}: {why}" for name, why in misfits.items()][:_MAX_LISTED]
            reasons += [f"{name} is excluded: {why}" for name, why in unit.excluded.items()]
            subject = f"{self._devices.pack} has no variant of {self._name}"
            raise UnsupportedError(
                "\n  ".join([f"{subject} for these arguments on {device.gpu}:", *reasons])
            )
        try:
            return load(device, self._name, variant_fit.best(fitting, flat), given)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None

    def _device_of(self, given: dict[str, Any]) -> int:
        devices = {tensor.device: name for name, tensor in nested.tensors_in(given)}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            found = " and ".join(f"{name} on {device}" for device, name in devices.items())
            raise ValueError(f"{self._name}: tensors must be on one CUDA device, got {found}")
        return next(iter(devices)).index if devices else torch.cuda.current_device()


def _arguments(unit: Unit) -> list[str]:
    """As the Triton function has them, or else the parameters: constants then go by name."""
    entries = unit.variants.values()
    params = [param.name for entry in entries for param in entry.visible_params]
    return unit.arguments or list(dict.fromkeys(params))
