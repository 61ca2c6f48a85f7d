"""Serves a program's Triton launches and autotuning from recorded packs."""

import threading
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.runtime import Autotuner, Heuristics, JITFunction

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.manifest import Entry
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.triton.lazy_driver import defer_compilation
from sgl_prebuilt.recording.triton.section import Specialisation
from sgl_prebuilt.recording.triton.specialiser import Specialiser
from sgl_prebuilt.recording.triton.tuning import Tuning, replay_tunings
from sgl_prebuilt.runtime.device import Device, Devices
from sgl_prebuilt.runtime.grid_launch import Grid, GridLauncher, Selection, load

_RECORD = "Record it: sgl-prebuilt record -o kernels.lock -- YOUR COMMAND, and build again"


class Served:
    """What a served launch returns, in place of Triton's CompiledKernel."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.n_regs, self.n_spills = entry.symbol, entry.registers, entry.stack // 4
        self.metadata = SimpleNamespace(
            name=entry.symbol,
            shared=entry.dynamic_shared,
            num_warps=entry.threads // 32,
            num_stages=entry.options["stages"],
        )

    def _init_handles(self) -> None:
        """Programs call this to have n_regs filled in, which it already is."""

    def __getitem__(self, grid: Grid) -> Any:
        raise UnsupportedError(
            f"{self.name} is served from a pack, so there is no CompiledKernel to launch: "
            "launch the @triton.jit function itself"
        )


class _Playback:
    def __init__(self) -> None:
        self.strict = False
        self.packs: list[Devices] = []
        #: Tells kernels that the packs have changed.
        self.generation = 0


_playback = _Playback()
_installing = threading.Lock()


class _RecordedLauncher(GridLauncher):
    def __init__(self, function: Any) -> None:
        params = function.params
        super().__init__(
            f"{function.module}.{function.__name__}",
            function.arg_names,
            {param.name: param.default for param in params if param.has_default},
            [param.name for param in params if param.is_constexpr],
        )
        self.specialiser = Specialiser(function)
        self.generation = _playback.generation
        self.results: dict[str, Served] = {}
        self._warned = False

    def select(self, given: dict[str, Any]) -> Selection | None:
        launch = self.specialiser.specialise(given).launch
        if launch.unsupported:
            self.miss(f"needs {launch.unsupported}, which a pack cannot provide")
            return None
        source, variant, problem = self.specialiser.source, launch.name, None
        try:
            for device in self.devices(given):
                unit = device.unit(source)
                if variant in unit.variants:
                    selection = load(device, source, variant, given)
                    self.results.setdefault(selection.entry.cubin, Served(selection.entry))
                    return selection
                if variant in unit.excluded:
                    problem = f"is not built for {device.target.name}: {unit.excluded[variant]}"
        except UnsupportedError as error:
            problem = f"cannot be served: {error}"
        self.miss(problem or f"{self._absence()} {_describe(launch)}. {_RECORD}")
        return None

    def devices(self, given: dict[str, Any]) -> list[Device]:
        """The packs that have this kernel, on the GPU of the launch."""
        packs = [p for p in _playback.packs if self.specialiser.source in p.pack.manifest.kernels]
        current = [p for p in packs if p.pack.manifest.compilers["triton"] == triton.__version__]
        if packs and not current:
            built = packs[0].pack.manifest.compilers["triton"]
            raise UnsupportedError(
                f"{packs[0].pack} is from Triton {built}, not {triton.__version__}. {_RECORD}"
            )
        ordinal = self._ordinal(given) if current else 0
        return [devices[ordinal] for devices in current]

    def miss(self, problem: str) -> None:
        if _playback.strict:
            raise UnsupportedError(f"{self._name} {problem}.")
        if not self._warned:
            self._warned = True
            message = f"sgl-prebuilt: falling back to Triton's JIT: {self._name} {problem}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _ordinal(self, given: dict[str, Any]) -> int:
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        for name, tensor in tensors.items():
            if not tensor.is_cuda and tensor.numel() and not tensor.is_pinned():
                raise ValueError(f"{self._name}: {name} is on {tensor.device}, not on a GPU")
        ordinals = {tensor.get_device() for tensor in tensors.values() if tensor.is_cuda}
        return ordinals.pop() if len(ordinals) == 1 else _current_device()

    def _absence(self) -> str:
        names = [name for devices in _playback.packs for name in devices.pack.manifest.kernels]
        stem = self.specialiser.source.rpartition("_")[0]
        if self.specialiser.source not in names and any(
            n.rpartition("_")[0] == stem for n in names
        ):
            return "has changed since it was recorded, and is launched with"
        return "was not recorded with"


def serve(packs: list[Pack], strict: bool) -> None:
    with _installing:
        if not _playback.generation:
            defer_compilation()
            JITFunction.run = _serving(JITFunction.run)
            replay_tunings(_recorded_config)
        _playback.packs = [*map(Devices, packs), *_playback.packs]
        _playback.strict |= strict
        _playback.generation += 1


def _launcher_of(function: Any) -> _RecordedLauncher:
    launcher: _RecordedLauncher | None = function.__dict__.get("_sgl_prebuilt")
    if (
        launcher is None
        or launcher.generation != _playback.generation
        or not launcher.specialiser.is_current()
    ):
        launcher = function._sgl_prebuilt = _RecordedLauncher(function)
    return launcher


def _serving(jit: Callable[..., Any]) -> Callable[..., Any]:
    def run(function: Any, /, *args: Any, grid: Grid, warmup: bool, **kwargs: Any) -> Any:
        launcher = _launcher_of(function)
        hooks = function.pre_run_hooks
        if warmup or hooks or launcher.specialiser.starred:
            given = {} if launcher.specialiser.starred else launcher.bind(args, kwargs)
            selection = launcher.select(given)
            for hook in hooks if selection else ():  # the JIT calls them itself
                hook(*args, **kwargs)
            if selection and not warmup:
                launcher.launch(grid, args, kwargs)
        else:
            selection = launcher.launch(grid, args, kwargs)
        if selection is None:
            return jit(function, *args, grid=grid, warmup=warmup, **kwargs)
        return launcher.results[selection.entry.cubin]

    return run


def _recorded_config(tuning: Tuning) -> Any:
    if len(tuning.configs) == 1:
        return tuning.configs[0]
    launcher, given = _launcher_of(tuning.function), tuning.given
    try:
        units = [device.unit(launcher.specialiser.source) for device in launcher.devices(given)]
    except UnsupportedError as error:
        launcher.miss(f"cannot be served: {error}")
        return None
    chosen = tuning.recorded(choice for unit in units for choice in unit.choices)
    if not chosen:
        launcher.miss(
            f"has no autotuning recorded for this GPU and source with ({tuning.key}). {_RECORD}"
        )
        return None
    if len(chosen) > 1:  # runs disagreed, and each recorded its own launches with its own choice
        shipped = {variant for unit in units for variant in unit.variants}
        chosen.sort(key=lambda c: _variant_of(tuning.tuner, launcher, given, c) not in shipped)
    return chosen[0]


def _variant_of(tuner: Any, launcher: _RecordedLauncher, given: dict[str, Any], config: Any) -> str:
    arguments, layer = given | config.all_kwargs(), tuner.fn
    while isinstance(layer, Heuristics):
        for name, rule in layer.values.items():
            arguments[name] = rule(arguments)
        layer = layer.fn
    if isinstance(layer, Autotuner):
        return ""  # the variant also depends on that one's choice
    del arguments["grid"], arguments["warmup"]
    return launcher.specialiser.specialise(arguments).launch.name


def _current_device() -> int:
    return int(triton.runtime.driver.active.get_current_device())


def _describe(launch: Specialisation) -> str:
    settings = {**launch.constants, "num_warps": launch.options["num_warps"]}
    return f"({', '.join([launch.signature, *(f'{k}={v}' for k, v in settings.items())])})"
