"""Finds the variant that serves a launch among the packs, or says why there is none."""

from typing import Any, NamedTuple

import triton

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.recording.misses import RECORD_IT
from sgl_prebuilt.recording.triton.fit import Candidate, best_fit, nearest
from sgl_prebuilt.recording.triton.section import Specialisation
from sgl_prebuilt.runtime.device import Device, Devices
from sgl_prebuilt.runtime.nested import tensors_in

_MAX_DIFFERENCES = 3


class Found(NamedTuple):
    device: Device
    variant: str


class Shelf:
    """What the packs have of one kernel, on one GPU."""

    def __init__(self, packs: list[Devices], source: str, ordinal: int) -> None:
        """Raises UnsupportedError if they have the kernel, but not for this GPU or this Triton."""
        having = [p for p in packs if source in p.pack.manifest.kernels]
        current = [p for p in having if p.pack.manifest.compilers["triton"] == triton.__version__]
        if having and not current:
            built = having[0].pack.manifest.compilers["triton"]
            raise UnsupportedError(
                f"{having[0].pack} is from Triton {built}, not {triton.__version__}. {RECORD_IT}"
            )
        devices = [pack[ordinal] for pack in current]
        units = [(device, device.unit(source)) for device in reversed(devices)]
        self.choices = [choice for _, unit in reversed(units) for choice in unit.choices]
        self._homes = {name: device for device, unit in units for name in unit.variants}
        self._excluded = {
            name: f"is not built for {device.target.name}: {reason}"
            for device, unit in units
            for name, reason in unit.excluded.items()
        }
        # A pack of format 2 does not say what its variants serve, so only their names can match.
        self._candidates = {
            name: Candidate.from_json(entry.serves)
            for _, unit in units
            for name, entry in unit.variants.items()
            if entry.serves
        }
        stem = source.rpartition("_")[0]
        names = (name for pack in packs for name in pack.pack.manifest.kernels)
        self._absence = None if having else "was not recorded"
        if not having and any(name.rpartition("_")[0] == stem for name in names):
            self._absence = "has changed since it was recorded"

    def find(self, launch: Specialisation, exact: bool) -> Found | None:
        name = launch.name
        if name not in self._homes and not exact and not launch.unsupported:
            name = best_fit(self._candidates, launch) or name
        return Found(self._homes[name], name) if name in self._homes else None

    def why_not(self, launch: Specialisation) -> str:
        if launch.unsupported:
            return f"needs {launch.unsupported}, which a pack cannot provide"
        if self._absence or launch.name in self._excluded:
            return self._excluded.get(launch.name) or f"{self._absence}. {RECORD_IT}"
        if differences := nearest(self._candidates, launch):
            shown = "; ".join(differences[:_MAX_DIFFERENCES])
            more = len(differences) - _MAX_DIFFERENCES
            shown += f"; and {more} more" if more > 0 else ""
            return f"has no variant for this launch. Against the nearest one, {shown}. {RECORD_IT}"
        if self._candidates:
            return f"has only a general variant for ({launch.signature}), and --exact is on"
        return f"was not recorded with ({launch.signature}) and {launch.constants}. {RECORD_IT}"


def device_of(kernel: str, given: dict[str, Any]) -> int:
    tensors = dict(tensors_in(given))
    for name, tensor in tensors.items():
        if not tensor.is_cuda and tensor.numel() and not tensor.is_pinned():
            raise ValueError(f"{kernel}: {name} is on {tensor.device}, not on a GPU")
    ordinals = {tensor.get_device() for tensor in tensors.values() if tensor.is_cuda}
    return int(
        ordinals.pop() if len(ordinals) == 1 else triton.runtime.driver.active.get_current_device()
    )
