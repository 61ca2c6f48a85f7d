"""Launches one `@triton.jit` function from the packs. It needs torch, which recording does not."""

from dataclasses import replace
from functools import cache
from typing import Any

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.compilers.triton.recorder import recorder
from sgl_prebuilt.compilers.triton.selection import Shelf, device_of
from sgl_prebuilt.compilers.triton.served_kernel import ServedKernel
from sgl_prebuilt.compilers.triton.specialiser import Specialiser
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.runtime.device import Devices
from sgl_prebuilt.runtime.grid_launch import GridLauncher, Selection, load

_devices = cache(Devices)


class RecordedLauncher(GridLauncher):
    def __init__(self, function: Any, request: Request) -> None:
        params = function.params
        super().__init__(
            request.name,
            function.arg_names,
            {param.name: param.default for param in params if param.has_default},
            [param.name for param in params if param.is_constexpr],
        )
        self.specialiser = Specialiser(function)
        self.shelves = broker.shelves
        self._function, self._request = function, request
        self._shelves: dict[int, Shelf] = {}

    def select(self, given: dict[str, Any]) -> Selection | None:
        launch, request = self.specialiser.specialise(given).launch, self._request
        try:
            shelf = self.shelf(given)
            if found := shelf.find(launch, broker.context.exact):
                selection = load(found.device, self.specialiser.source, found.variant, given)
                result = ServedKernel(found.device, selection, launch, self._function, given)
                reason = Reason.EXACT if found.variant == launch.name else Reason.GENERAL_VARIANT
                broker.hit(replace(request, given_key=launch.name), reason=reason)
                return selection._replace(result=result)
            miss = shelf.why_not(launch)
        except UnsupportedError as error:
            miss = Miss(Reason.UNSUPPORTED, [str(error)])
        try:
            broker.miss(request, miss)
        except UnsupportedError:
            if broker.notes_launches:  # the JIT, through which it would be noted, is not reached
                recorder().observe(self._function, (), given)
            raise
        return None

    def shelf(self, given: dict[str, Any]) -> Shelf:
        ordinal = device_of(self._name, given)
        if ordinal not in self._shelves:
            packs = list(map(_devices, [*broker.bundles.values(), *self.shelves.packs]))
            self._shelves[ordinal] = Shelf(packs, self.specialiser.source, ordinal)
        return self._shelves[ordinal]
