"""Reads `quantization_config`, and refuses every scheme but FP8 e4m3."""

from dataclasses import dataclass

from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields
from sgl_prebuilt.ops.fp8_scales import BLOCK

_PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"]


@dataclass(frozen=True)
class Fp8Config:
    """Which matrices are FP8 is not here: the checkpoint's tensors say that."""

    by_block: bool = False
    #: False for a scheme that quantises only the weights.
    quantises_inputs: bool = True


def read_quantization(config: JsonFields) -> Fp8Config | None:
    # Early releases of compressed-tensors wrote the second key.
    key = (
        "quantization_config" if config.fields.get("quantization_config") else "compression_config"
    )
    if not config.fields.get(key):
        return None
    settings = _inner(config, key)
    if settings.choice("quant_method", ["fp8", "compressed-tensors"]) == "compressed-tensors":
        return _compressed_tensors(settings)
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    return Fp8Config(by_block=_has_blocks(settings, "weight_block_size"))


def _compressed_tensors(settings: JsonFields) -> Fp8Config:
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.fields.get(key):
            settings.refuse(key, "it is not supported")
    _inner(settings, "sparsity_config").choice("format", ["dense"], "dense")
    groups = _inner(settings, "config_groups")
    schemes = [_scheme(groups, name) for name in groups.fields]
    if not schemes:
        settings.refuse("config_groups", "it must have an FP8 scheme for weights")
    settings.choice("format", ["float-quantized", "naive-quantized", "mixed-precision"])
    return Fp8Config(any(s.by_block for s in schemes), all(s.quantises_inputs for s in schemes))


def _scheme(groups: JsonFields, name: str) -> Fp8Config:
    if isinstance(groups.fields[name], list):  # the targets of a preset
        if name.upper() not in _PRESETS:
            groups.refuse(name, f"the supported presets are {', '.join(_PRESETS)}")
        return Fp8Config(by_block=name.upper() == "FP8_BLOCK")
    scheme = _inner(groups, name)
    if "weights" not in scheme.fields:
        scheme.refuse("weights", "a scheme that does not quantise weights is not supported")
    for key in ("weights", "input_activations", "output_activations"):
        if key in scheme.fields:
            numbers = _inner(scheme, key)
            kind = f"{numbers.fields.get('type', 'int')}{numbers.count('num_bits', 8)}"
            if kind != "float8" or not numbers.flag("symmetric", True):
                scheme.refuse(key, f"only symmetric FP8 is supported, and this is {kind:.20}")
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
