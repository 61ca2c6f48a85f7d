"""Where the plugin enters SGLang: as the model is made, once it is loaded, and before an update.

All that can be decided is decided before the weights load, since 4-bit ones are repacked in place
of SGLang's own repacking, and there is no way back from that.
"""

import multiprocessing
import sys
from pkgutil import resolve_name
from typing import Any

import torch

from sgl_prebuilt import machine
from sgl_prebuilt.errors import Error, UnsupportedError
from sgl_prebuilt.integrations.sglang import names
from sgl_prebuilt.integrations.sglang.decoder import FusedDecoder
from sgl_prebuilt.integrations.sglang.requirements import require_gpu, require_options


def install() -> None:
    if reason := names.why_unusable():
        if not multiprocessing.parent_process():
            _report_fallback(reason)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plugin = Plugin()
    for name, hook in (
        (names.MAKE_MODEL, plugin.after_making),
        (names.LOAD_MODEL, plugin.after_loading),
        (names.WHY_NO_UPDATES, plugin.before_updating),
    ):
        HookRegistry.register(name.replace(":", "."), hook, HookType.AFTER)


class Plugin:
    """Each hook gets the result of SGLang's function first, and then its arguments."""

    def __init__(self) -> None:
        self._decoder: FusedDecoder | None = None
        self._has_decided = False

    def after_making(self, model: torch.nn.Module, model_config: Any, *_: Any, **__: Any) -> None:
        if self._has_decided:  # a draft model comes second
            return
        self._has_decided = True
        try:
            require_options(resolve_name(names.CONTEXT)().resolved_server_args_dict())
            require_device(next(model.parameters()).device, model_config.dtype)
            self._decoder = FusedDecoder(model, model_config)
        except Exception as error:  # a release may have changed in any way
            _report_fallback(_reason(error))

    def after_loading(self, _: None, runner: Any) -> None:
        if not (decoder := self._decoder):
            return
        try:
            decoder.take_over()
        except Exception as error:
            self._decoder = None
            if decoder.has_four_bits:
                raise UnsupportedError(
                    f"the SGLang plugin cannot take these 4-bit weights: {_reason(error)}"
                ) from error
            _report_fallback(_reason(error))
        else:
            _report(decoder.summary())

    def before_updating(self, refusal: str | None, *_: Any) -> str | None:
        return refusal or (self._decoder.why_no_updates() if self._decoder else None)


def require_device(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        raise UnsupportedError(f"the model is on the device {device.type}, not on an NVIDIA GPU")
    require_gpu(machine.gpus()[device.index])
    if dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError(f"the kernels are tuned for 16 bits, and the model is {dtype}")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"this release is not as expected: {error!r}"


def _report_fallback(reason: str) -> None:
    _report(f"SGLang runs its own layers: {reason}")


def _report(line: str) -> None:
    """Not through logging, since SGLang's Engine shows only errors."""
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        print(f"sgl-prebuilt: {line}", file=sys.stderr, flush=True)
