"""Reads how a checkpoint is quantised, and refuses by name every scheme that cannot run."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from sgl_prebuilt.inference.checkpoint.int4_config import (
    Int4Config,
    read_awq,
    read_gptq,
    read_w4a16,
)
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields, read_settings
from sgl_prebuilt.ops.common.fp8_scales import BLOCK

_METHODS = ["fp8", "compressed-tensors", "modelopt", "awq", "gptq", "mxfp4"]
_PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"]


@dataclass(frozen=True)
class Fp8Config:
    """Which matrices are FP8 is not here: the checkpoint's tensors say that."""

    name: ClassVar[str] = "fp8"
    by_block: bool = False
    #: False for a scheme that quantises only the weights.
    quantises_inputs: bool = True


@dataclass(frozen=True)
class Mxfp4Config:
    """gpt-oss's scheme, which is for its experts alone."""

    name: ClassVar[str] = "mxfp4"


Quantization = Fp8Config | Int4Config | Mxfp4Config

#: By `quant_algo`, which some releases of ModelOpt write in lower case.
_MODELOPT = {
    "FP8": Fp8Config(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Config(),
    "FP8_PB_WO": Fp8Config(by_block=True, quantises_inputs=False),
}


def read_quantization(folder: Path, *configs: JsonFields) -> Quantization | None:
    """The weights' scheme. A checkpoint that has one only for its KV cache gives None."""
    settings = _find_settings(folder, configs)
    return _any_method(settings) if settings else None


def read_kv_cache_scheme(folder: Path, *configs: JsonFields) -> str | None:
    """What the checkpoint says that its KV cache was calibrated for, such as "fp8" or "int8"."""
    settings = _find_settings(folder, configs)
    return _kv_cache_scheme(_unwrap(settings)) if settings else None


def _find_settings(folder: Path, configs: tuple[JsonFields, ...]) -> JsonFields | None:
    """From the first of `configs` that has a scheme, or else from a tool's own file."""
    for config in configs:
        # Early releases of compressed-tensors wrote the second key.
        for key in ("quantization_config", "compression_config"):
            if config.fields.get(key):
                return _inner(config, key)
    if (gptq := read_settings(folder / "quantize_config.json", optional=True)).fields:
        return JsonFields(gptq.origin, {"quant_method": "gptq"} | gptq.fields)
    if "w_bit" in (awq := read_settings(folder / "quant_config.json", optional=True)).fields:
        renamed = {"bits": awq.fields["w_bit"], "group_size": awq.fields.get("q_group_size")}
        return JsonFields(awq.origin, awq.fields | renamed | {"quant_method": "awq"})
    own = _unwrap(read_settings(folder / "hf_quant_config.json", optional=True))
    if own.fields.keys() & {"quant_algo", "kv_cache_quant_algo"}:
        return JsonFields(own.origin, own.fields | {"quant_method": "modelopt"})
    return None


def _kv_cache_scheme(settings: JsonFields) -> str | None:
    scheme = settings.fields.get("kv_cache_scheme") or settings.fields.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        scheme = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}".replace("float", "fp")
    return str(scheme).lower() if scheme else None


def _any_method(settings: JsonFields) -> Quantization | None:
    implied = "modelopt" if settings.fields.keys() & {"quant_algo", "quantization"} else None
    method = settings.choice("quant_method", _METHODS, implied)
    if method in ("awq", "gptq"):
        return read_awq(settings) if method == "awq" else read_gptq(settings)
    if method == "mxfp4":
        return Mxfp4Config()
    if method == "modelopt":
        return _modelopt(_unwrap(settings))
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    return Fp8Config(by_block=_has_blocks(settings, "weight_block_size"))


def _unwrap(settings: JsonFields) -> JsonFields:
    """ModelOpt's settings are flat, or under one key."""
    return _inner(settings, "quantization") if "quantization" in settings.fields else settings


def _modelopt(settings: JsonFields) -> Fp8Config | None:
    if "quant_algo" not in settings.fields and _kv_cache_scheme(settings):
        return None
    scheme = _MODELOPT.get(str(settings.fields.get("quant_algo")).upper())
    if scheme is None:
        settings.refuse("quant_algo", f"modelopt's supported algorithms are {', '.join(_MODELOPT)}")
    if scheme.by_block and settings.count("group_size", BLOCK) != BLOCK:
        settings.refuse("group_size", f"modelopt's blocks must be {BLOCK} x {BLOCK}")
    return scheme


def _compressed_tensors(settings: JsonFields) -> Fp8Config | Int4Config | None:
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.fields.get(key):
            settings.refuse(key, "it is not supported")
    _inner(settings, "sparsity_config").choice("format", ["dense"], "dense")
    groups = _inner(settings, "config_groups")
    if not groups.fields and _kv_cache_scheme(settings):
        return None
    if groups.fields and all(_is_int4(groups, name) for name in groups.fields):
        settings.choice("format", ["pack-quantized", "mixed-precision"])
        return read_w4a16([_inner(groups, name) for name in groups.fields])
    schemes = [_scheme(groups, name) for name in groups.fields]
    if not schemes:
        settings.refuse("config_groups", "it must have a scheme for weights")
    settings.choice("format", ["float-quantized", "naive-quantized", "mixed-precision"])
    return Fp8Config(any(s.by_block for s in schemes), all(s.quantises_inputs for s in schemes))


def _is_int4(groups: JsonFields, name: str) -> bool:
    if isinstance(groups.fields[name], list):
        return False
    weights = _inner(_inner(groups, name), "weights").fields
    return (weights.get("type", "int"), weights.get("num_bits")) == ("int", 4)


def _scheme(groups: JsonFields, name: str) -> Fp8Config:
    if isinstance(groups.fields[name], list):  # the targets of a preset
        if name.upper() not in _PRESETS:
            groups.refuse(
                name,
                f"the supported presets are {', '.join(_PRESETS)}; write any other out as a group",
            )
        return Fp8Config(by_block=name.upper() == "FP8_BLOCK")
    scheme = _inner(groups, name)
    if "weights" not in scheme.fields:
        scheme.refuse("weights", "a scheme that does not quantise weights is not supported")
    for key in ("weights", "input_activations", "output_activations"):
        if key in scheme.fields:
            numbers = _inner(scheme, key)
            kind = f"{numbers.fields.get('type', 'int')}{numbers.count('num_bits', 8)}"
            if kind != "float8" or not numbers.flag("symmetric", True):
                scheme.refuse(
                    key,
                    "only symmetric FP8 in every scheme, or int4 weights in every scheme, are "
                    f"supported, and this is {kind:.20}",
                )
    weights = _inner(scheme, "weights")
    implied = "group" if weights.fields.get("group_size", -1) != -1 else "tensor"
    by_block = weights.choice("strategy", ["tensor", "channel", "block"], implied) == "block"
    by_block = by_block and _has_blocks(weights, "block_structure")
    return Fp8Config(by_block, "input_activations" in scheme.fields)


def _has_blocks(settings: JsonFields, key: str) -> bool:
    if settings.fields.get(key) not in (None, [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        settings.refuse(key, f"only blocks of {BLOCK} x {BLOCK} are supported")
    return key in settings.fields


def _inner(outer: JsonFields, key: str) -> JsonFields:
    return JsonFields(f"{outer.origin}: {key:.100}", outer.section(key))
