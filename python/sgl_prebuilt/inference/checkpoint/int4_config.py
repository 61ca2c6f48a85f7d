"""Reads the settings of AWQ, GPTQ and compressed-tensors for weights of four-bit integers."""

from dataclasses import dataclass

from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields
from sgl_prebuilt.ops.common.packed_weights import WORD_COLUMNS

#: The group size that stands for one group in each row.
WHOLE_ROW = -1
_MAX_GROUP_SIZE = 2**20
#: GPTQModel's options that change what a layer computes.
_UNSUPPORTED = {
    "rotation": "Hadamard rotations are not supported",
    "adapter": "adapters are not supported",
    "activation": "weights of four bits need unquantised inputs",
    "is_marlin_format": "Marlin-packed weights are not supported",
}


@dataclass(frozen=True)
class Int4Config:
    """Which matrices are quantised is not here: the checkpoint's tensors say that."""

    #: The `quant_method`.
    name: str
    #: A matrix has any one of these, and the number of its scales tells which.
    group_sizes: tuple[int, ...]
    #: Whether all zero points are 8. None if that differs by layer.
    is_symmetric: bool | None
    #: Whether every matrix must say which group each of its columns is in.
    has_activation_order: bool = False
    #: GPTQ's first format saves each zero point less one.
    lowers_zeros: bool = False


def read_awq(settings: JsonFields) -> Int4Config:
    _check_form(settings, ["gemm"])
    if settings.fields.get("backend") == "llm-awq":
        settings.refuse("backend", "only AWQ's GEMM form is supported")
    return _with_overrides("awq", settings, not settings.flag("zero_point", True))


def read_gptq(settings: JsonFields) -> Int4Config:
    lowers_zeros = _check_form(settings, ["gptq", "gptq_v2"]) == "gptq"
    return _with_overrides("gptq", settings, settings.flag("sym", True), lowers_zeros)


def read_w4a16(schemes: list[JsonFields]) -> Int4Config:
    """From compressed-tensors' `config_groups`."""
    sizes, symmetries, orders = [], set(), set()
    for scheme in schemes:
        scheme.choice("format", ["pack-quantized"], "pack-quantized")
        for key in ("input_activations", "output_activations"):
            if key in scheme.fields:
                scheme.refuse(key, _UNSUPPORTED["activation"])
        weights = JsonFields(f"{scheme.origin}: weights", scheme.section("weights"))
        size = _group_size(weights, WHOLE_ROW)
        implied = "channel" if size == WHOLE_ROW else "group"
        by_group = weights.choice("strategy", ["group", "channel"], implied) == "group"
        sizes.append(size if by_group else WHOLE_ROW)
        symmetries.add(weights.flag("symmetric", True))
        # "weight" and its alias "static" leave the columns in their own groups.
        order = weights.fields.get("actorder", False)
        if not isinstance(order, bool):
            order = weights.choice("actorder", ["group", "dynamic", "weight", "static"])
        orders.add(order in (True, "group", "dynamic"))
    is_symmetric = symmetries.pop() if len(symmetries) == 1 else None
    return Int4Config("compressed-tensors", tuple(dict.fromkeys(sizes)), is_symmetric, all(orders))


def _check_form(settings: JsonFields, forms: list[str]) -> str:
    """Tools name the form under three keys, in either case. The first form is the default."""
    _check_bits(settings)
    settings.choice("pack_dtype", ["int32"], "int32")
    for key, reason in _UNSUPPORTED.items():
        if settings.fields.get(key):
            settings.refuse(key, reason)
    stated = []
    for key in ("checkpoint_format", "format", "version"):
        if key in settings.fields:
            stated.append(str(settings.fields[key]).lower())
            if stated[-1] not in forms:
                settings.refuse(key, f"the supported values are {', '.join(forms)}")
            if stated[-1] != stated[0]:
                settings.refuse(key, f"another key says that the form is {stated[0]}")
    return stated[0] if stated else forms[0]


def _with_overrides(
    name: str, settings: JsonFields, is_symmetric: bool, lowers_zeros: bool = False
) -> Int4Config:
    """GPTQModel's `dynamic` has other settings for the layers that match each of its patterns."""
    sizes, has_order = [_group_size(settings, 128)], settings.flag("desc_act")
    patterns = JsonFields(f"{settings.origin}: dynamic", settings.section("dynamic"))
    varies = False
    for pattern in patterns.fields:
        if not pattern.startswith("-:"):  # those layers are left unquantised
            own = JsonFields(f"{patterns.origin}: {pattern:.100}", patterns.section(pattern))
            _check_bits(own)
            sizes.append(_group_size(own, sizes[0]))
            varies |= own.flag("sym", is_symmetric) != is_symmetric
            has_order &= own.flag("desc_act", has_order)
    distinct = tuple(dict.fromkeys(sizes))
    return Int4Config(name, distinct, None if varies else is_symmetric, has_order, lowers_zeros)


def _check_bits(settings: JsonFields) -> None:
    if settings.fields.get("bits", 4) != 4:
        settings.refuse("bits", "only 4 bits are supported")


def _group_size(settings: JsonFields, default: int) -> int:
    if settings.fields.get("group_size", default) == WHOLE_ROW:
        return WHOLE_ROW
    size = settings.count("group_size", default)
    if size % WORD_COLUMNS or size > _MAX_GROUP_SIZE:
        settings.refuse(
            "group_size",
            f"it must be a multiple of {WORD_COLUMNS} up to {_MAX_GROUP_SIZE}, or {WHOLE_ROW}",
        )
    return size
