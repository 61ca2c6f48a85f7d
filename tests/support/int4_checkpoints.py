"""Checkpoints of four-bit integers, and transformers' model with the dequantised weights.

AWQ's and GPTQ's tools are too heavy to depend on, and compressed-tensors no longer writes
activation orders, so those forms have writers here.
"""

import torch

from support.checkpoints import edit_json, load_oracle, save_tiny
from support.fp8_checkpoints import rewrite

#: Rows are no whole blocks of the kernels', and have several groups.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def save_plain(folder, family="llama", **settings):
    def soften(tensors):  # sharp attention would multiply the noise of 16-bit products
        for name, tensor in tensors.items():
            if name.endswith(("q_norm.weight", "q_proj.weight")):
                tensor /= 3

    rewrite(save_tiny(folder, family, **(SIZES | settings)), soften)
    return folder


def round_to_nearest(weight, column_groups, symmetric):
    """Codes, and each row's fp16 scales and zero points."""
    groups = [weight[:, column_groups == g] for g in range(int(column_groups.max()) + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1)
    high = torch.stack([group.amax(1) for group in groups], 1)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).half()
    zeros = (torch.full_like(low, 8) if symmetric else -low / scales).round().clamp(0, 15).long()
    if not symmetric:
        zeros[0, 0], zeros[-1, -1] = 0, 15  # GPTQ's first format wraps around at 0
    codes = (weight / scales[:, column_groups]).round().long() + zeros[:, column_groups]
    return codes.clamp(0, 15), scales, zeros


def words(numbers, places=range(8)):
    """Each eight numbers of a row as an int32, in which the nth is at `places[n]`."""
    return (numbers.unflatten(1, (-1, 8)) << 4 * torch.tensor(places)).sum(2).int()


def as_awq(codes, scales, zeros, column_groups):
    places = 0, 4, 1, 5, 2, 6, 3, 7
    return {"qweight": words(codes.T, places), "qzeros": words(zeros.T, places), "scales": scales.T}


def as_gptq_v2(codes, scales, zeros, column_groups):
    packed = {"qweight": words(codes).T, "qzeros": words(zeros.T)}
    return packed | {"scales": scales.T, "g_idx": column_groups.int()}


def as_gptq(codes, scales, zeros, column_groups):
    return as_gptq_v2(codes, scales, zeros, column_groups) | {"qzeros": words(zeros.T - 1)}


def as_compressed_tensors(codes, scales, zeros, column_groups):
    saved = {"weight_packed": words(codes), "weight_scale": scales}
    if (zeros != 8).any():
        saved["weight_zero_point"] = words(zeros.T).T
    if (column_groups.diff() < 0).any():
        saved["weight_g_idx"] = column_groups.int()
    return saved | {"weight_shape": torch.tensor(codes.shape)}


WRITERS = {
    "awq": as_awq,
    "gptq": as_gptq,
    "gptq_v2": as_gptq_v2,
    "compressed-tensors": as_compressed_tensors,
}


def settings_of(form, group_size=64, symmetric=False, ordered=False):
    if form == "compressed-tensors":
        weights = {"num_bits": 4, "type": "int", "group_size": group_size, "symmetric": symmetric}
        scheme = {"weights": weights | {"actorder": "group" if ordered else None}}
        return {"quant_method": form, "format": "pack-quantized", "config_groups": {"0": scheme}}
    shared = {"bits": 4, "group_size": group_size}
    if form == "awq":
        return shared | {"quant_method": "awq", "version": "GEMM", "zero_point": not symmetric}
    own = {"checkpoint_format": form, "sym": symmetric, "desc_act": ordered}
    return shared | {"quant_method": "gptq"} | own


def quantise(folder, form, *, layers=None, **scheme):
    """Quantises the folder's projections in place. Returns the oracle.

    `layers` maps the end of a layer's name to changes of its scheme, or to None to leave it plain.
    Layers of one width share an activation order, unless they have another `seed`.
    """
    quantised = {}

    def one(weight, group_size=64, symmetric=False, ordered=False, seed=0):
        width = weight.shape[1]
        places = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
        groups = (places if ordered else torch.arange(width)) // (group_size % (width + 1))
        codes, scales, zeros = round_to_nearest(weight, groups, symmetric)
        weight.copy_((codes - zeros[:, groups]) * scales[:, groups].float())
        return WRITERS[form](codes, scales, zeros, groups)

    def round_trip(tensors):
        for name, weight in tensors.items():
            changes = {} if name.endswith("_proj.weight") else None
            for end, own in (layers or {}).items():
                changes = own if name.endswith(f"{end}.weight") else changes
            if changes is not None:
                quantised[name] = one(weight, **scheme | changes)

    def store(tensors):
        for name, saved in quantised.items():
            del tensors[name]
            tensors.update({name.removesuffix("weight") + kind: t for kind, t in saved.items()})

    rewrite(folder, round_trip)
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():  # they are views of the file that is about to change
        parameter.data = parameter.data.clone()
    rewrite(folder, store)
    edit_json(folder / "config.json", quantization_config=settings_of(form, **scheme))
    return oracle
