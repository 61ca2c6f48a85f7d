"""Chooses an engine's device, dtypes and quantisation."""

import torch

from sgl_prebuilt.errors import DriverError, UnsupportedError
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config, Quantization
from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.runtime.device import installed_device

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {device!r}")
    if chosen.type == "cpu":
        return chosen
    if not torch.cuda.is_available():
        raise DriverError(
            f"torch {torch.__version__} can use no GPU here; run `sgl-prebuilt doctor`"
        )
    ordinal = torch.cuda.current_device() if chosen.index is None else chosen.index
    if ordinal >= torch.cuda.device_count():
        raise ValueError(f"there is no {chosen}: this machine has {torch.cuda.device_count()} GPUs")
    installed_device(ordinal)  # refuses an unsupported GPU before any weight is read
    return torch.device("cuda", ordinal)


def choose_dtype(dtype: str | torch.dtype, prefers_fp16: bool, device: torch.device) -> torch.dtype:
    if dtype == "auto":
        if device.type == "cpu":
            return torch.float32
        return torch.float16 if prefers_fp16 else torch.bfloat16
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype must be auto, bfloat16, float16 or float32, got {dtype!r}")
    return _DTYPES[name]


def choose_kv_cache_dtype(asked: str | torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """`dtype` is the engine's."""
    if asked in ("fp8_e4m3", FP8):
        return FP8
    if asked == "auto" or _DTYPES.get(str(asked).removeprefix("torch.")) is dtype:
        return dtype
    own = str(dtype).removeprefix("torch.")
    raise ValueError(
        f"kv_cache_dtype must be auto, fp8_e4m3 or the engine's dtype ({own}), got {asked!r}"
    )


def choose_quantization(
    asked: str | None, saved: Quantization | None, device: torch.device
) -> Quantization | None:
    """A checkpoint that is quantised already keeps its own scheme."""
    if asked and saved and asked != saved.name:
        raise ValueError(f"quantization cannot be {asked}: the checkpoint is {saved.name} already")
    scheme = saved or (Fp8Config() if asked else None)
    if isinstance(scheme, Fp8Config) and device.type == "cuda":
        gpu = installed_device(device.index)
        if not gpu.target.has_fp8:
            raise UnsupportedError(
                f"FP8 weights cannot run on {gpu.gpu}: this wheel serves it with {gpu.target.name} "
                "code, which has no FP8 instructions; use an unquantised model"
            )
    return scheme
