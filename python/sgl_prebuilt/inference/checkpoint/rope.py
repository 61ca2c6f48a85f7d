"""Rotary frequencies, plain and scaled, from `rope_scaling` or `rope_parameters`."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from sgl_prebuilt.inference.checkpoint.families import Family
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields
from sgl_prebuilt.inference.checkpoint.windows import FULL, SLIDING


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    #: Multiplies the cosines and sines.
    amplitude: float
    #: The longest context that the scaling is meant for.
    context_length: int

    def cos_sin_cache(self, positions: int, device: torch.device) -> torch.Tensor:
        # In fp32, as in training: more exact angles would be further from what the model learnt.
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.amplitude


def read_ropes(config: JsonFields, family: Family, head_dim: int) -> tuple[Rope, Rope]:
    """For the layers that see every key, and for those with a window."""
    if family.window_rope_theta is None:
        if not config.fields.get("rope_scaling"):
            config = _with(config, config.fields.get("rope_parameters", family.rope_scaling))
        return (_read_rope(config, head_dim, family.rope_theta),) * 2
    by_type = config.section("rope_parameters")
    if by_type.keys() >= {FULL, SLIDING} and by_type.get("rope_type") == "default":
        # GPTQModel adds these two beside the types, where transformers does not read them.
        by_type = {k: v for k, v in by_type.items() if k not in ("rope_type", "rope_theta")}
    if by_type.keys() - {FULL, SLIDING}:
        config.refuse("rope_parameters", f"its keys must be {FULL} and {SLIDING}")
    # The older keys rope_theta and rope_scaling are for the layers that see every key.
    local = _with(config, by_type.get(SLIDING), rope_theta=None, rope_scaling=None)
    local_theta = config.positive("rope_local_base_freq", family.window_rope_theta)
    return (
        _read_rope(_with(config, by_type.get(FULL)), head_dim, family.rope_theta),
        _read_rope(local, head_dim, local_theta),
    )


def _with(config: JsonFields, parameters: object, **others: object) -> JsonFields:
    return JsonFields(config.origin, config.fields | {"rope_parameters": parameters} | others)


def _read_rope(config: JsonFields, head_dim: int, default_theta: float) -> Rope:
    max_positions = config.count("max_position_embeddings", 2048)
    rope = _rope_settings(config)
    if rope.number("partial_rotary_factor", 1) != 1:
        rope.refuse("partial_rotary_factor", "these architectures rotate the whole head")
    kind = rope.choice("rope_type", ["default", "dynamic", "linear", "llama3", "yarn"], "default")
    if "rope_type" not in rope.fields and rope.number("factor", 1) != 1:
        rope.refuse("factor", "it needs a rope_type, such as linear or yarn")
    theta = rope.positive("rope_theta", default_theta)
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    trained = config.count(
        "original_max_position_embeddings",
        rope.count("original_max_position_embeddings", max_positions),
    )

    # Dynamic scaling starts past max_position_embeddings, where the engine refuses to go.
    amplitude, context_length = 1.0, max_positions
    if kind == "linear":
        frequencies = frequencies / rope.positive("factor")
    elif kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        turns = trained * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1) if high != low else (turns > low).float()
        frequencies = _blend(frequencies, kept, rope.positive("factor"))
    elif kind == "yarn":
        factor = rope.positive("factor", max_positions / trained)
        frequencies = _blend(frequencies, _yarn_kept(rope, head_dim, theta, trained), factor)
        amplitude = _yarn_amplitude(rope, factor)
        context_length = max(max_positions, int(trained * factor))
    return Rope(tuple(frequencies.tolist()), amplitude, context_length)


def _rope_settings(config: JsonFields) -> JsonFields:
    """`rope_scaling` may have been added by hand to a file that has `rope_parameters`."""
    scaling, parameters = (_section(config, key) for key in ("rope_scaling", "rope_parameters"))
    outer = {k: v for k, v in config.fields.items() if k in ("rope_theta", "partial_rotary_factor")}
    if scaling:
        if parameters.get("rope_type") == "default":
            del parameters["rope_type"]
        for key, value in (outer | scaling).items():
            if parameters.get(key, value) != value:
                config.refuse("rope_scaling", f"it and rope_parameters disagree about {key}")
    return JsonFields(f"{config.origin} (RoPE settings)", outer | parameters | scaling)


def _section(config: JsonFields, key: str) -> dict[str, Any]:
    fields = JsonFields("", config.section(key)).fields
    if any(isinstance(value, dict) for value in fields.values()):
        config.refuse(key, "settings that differ by layer are not supported")
    if "type" in fields:  # the older name
        fields.setdefault("rope_type", fields.pop("type"))
    return fields


def _blend(frequencies: torch.Tensor, kept: torch.Tensor, factor: float) -> torch.Tensor:
    return frequencies / factor * (1 - kept) + frequencies * kept


def _yarn_kept(rope: JsonFields, head_dim: int, theta: float, trained: int) -> torch.Tensor:
    if theta <= 1:
        rope.refuse("rope_theta", "YaRN needs it to be above 1")

    def pair_that_turns(turns: float) -> float:
        return head_dim * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    first = pair_that_turns(rope.number("beta_fast", 0) or 32)
    last = pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_amplitude(rope: JsonFields, factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    own, all_dims = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return rope.number(
        "attention_factor", gain(own) / gain(all_dims) if own and all_dims else gain(1)
    )
