"""Rotary frequencies, plain and scaled, from either spelling of the configuration."""

import math
from dataclasses import dataclass

import torch

from sgl_prebuilt.inference.settings import Settings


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


def read_rope(config: Settings, head_dim: int, max_positions: int) -> Rope:
    given = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, dict) for value in given.values()):
        config.refuse("rope_parameters", "settings that differ by layer are not supported")
    inherited = {key: config.fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Settings(
        f"{config.origin} (RoPE settings)",
        {**inherited, "rope_type": given.get("type"), **Settings("", given).fields},
    )
    if rope.number("partial_rotary_factor", 1) != 1:
        rope.refuse("partial_rotary_factor", "these architectures rotate the whole head")
    kind = rope.choice("rope_type", ["default", "dynamic", "linear", "llama3", "yarn"], "default")
    theta = rope.positive("rope_theta", 10_000)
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


def _blend(frequencies: torch.Tensor, kept: torch.Tensor, factor: float) -> torch.Tensor:
    return frequencies / factor * (1 - kept) + frequencies * kept


def _yarn_kept(rope: Settings, head_dim: int, theta: float, trained: int) -> torch.Tensor:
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


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    own, all_dims = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    return rope.number(
        "attention_factor", gain(own) / gain(all_dims) if own and all_dims else gain(1)
    )
