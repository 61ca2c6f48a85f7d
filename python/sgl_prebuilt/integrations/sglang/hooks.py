"""Where the plugin enters SGLang: as the model is made, once it is loaded, before an update, and
at a prefill's attention.

All that can be decided is decided before the weights load, since 4-bit ones are repacked in place
of SGLang's own repacking, and there is no way back from that.
"""

import multiprocessing
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch

from sgl_prebuilt import machine
from sgl_prebuilt.errors import Error, UnsupportedError
from sgl_prebuilt.integrations.sglang import SWITCH, names
from sgl_prebuilt.integrations.sglang.attention import Extend
from sgl_prebuilt.integrations.sglang.decoder import FusedDecoder
from sgl_prebuilt.integrations.sglang.reports import report
from sgl_prebuilt.integrations.sglang.requirements import (
    require_gpu,
    require_options,
    require_reviewed,
)

#: Where the code is that our layers run in place of.
_LAYER_CODE = "sglang.srt.models.", "sglang.srt.layers.", "sglang.kernels."


def install() -> None:
    if reason := names.why_unusable():
        stay_out(reason)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plugin = Plugin()
    for name, hook in (
        (names.MAKE_MODEL, plugin.after_making),
        (names.LOAD_MODEL, plugin.after_loading),
        (names.WHY_NO_UPDATES, plugin.before_updating),
    ):
        HookRegistry.register(_target(name), hook, HookType.AFTER)
    HookRegistry.register(_target(names.EXTEND), plugin.around_extending, HookType.AROUND)


def _target(name: str) -> str:
    return name.replace(":", ".")


def stay_out(reason: str) -> None:
    """Every process of SGLang's comes to the same conclusion, and the first one says so."""
    if not multiprocessing.parent_process():
        _report_fallback(reason)


class Plugin:
    """Each hook gets SGLang's function or its result first, and then its arguments."""

    def __init__(self) -> None:
        self._decoder: FusedDecoder | None = None
        self._has_decided = False

    def after_making(self, model: torch.nn.Module, model_config: Any, *_: Any, **__: Any) -> None:
        if self._has_decided:  # a draft model comes second
            return
        self._has_decided = True
        try:
            context = resolve_name(names.CONTEXT)()
            require_options(options := context.resolved_server_args_dict())
            require_reviewed(options, context.server_args)
            _require_no_other_hooks()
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
                    f"the SGLang plugin cannot take these 4-bit weights: {_reason(error)}. "
                    f"To run without it, unset {SWITCH}."
                ) from error
            _report_fallback(_reason(error))
        else:
            report(decoder.summary())

    def before_updating(self, refusal: str | None, *_: Any) -> str | None:
        return refusal or (self._decoder.why_no_updates() if self._decoder else None)

    def around_extending(self, theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Our layer has the same sinks. Any other option may change the result.
        others = {name: value for name, value in options.items() if name != "sinks"}
        if self._decoder and others == {"save_kv_cache": True}:
            out = self._decoder.prefill_attention(Extend(*arguments))
            if out is not None:
                return out
        return theirs(*arguments, **options)


def require_device(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cuda":
        raise UnsupportedError(f"the model is on the device {device.type}, not on an NVIDIA GPU")
    require_gpu(machine.gpus()[device.index])
    if dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError(f"the kernels are tuned for 16 bits, and the model is {dtype}")


def _require_no_other_hooks() -> None:
    for target, hooks in resolve_name(names.HOOKS).items():
        own = target == _target(names.EXTEND)
        if len(hooks) > own and target.startswith(_LAYER_CODE):
            raise UnsupportedError(f"another plugin has a hook on {target}")


def _reason(error: Exception) -> str:
    return (
        str(error) if isinstance(error, Error) else f"SGLang's model is not as expected: {error!r}"
    )


def _report_fallback(reason: str) -> None:
    report(f"SGLang runs its own layers: {reason}")
