"""The dimensions of widely served open models, whole or split over several GPUs."""

import random
from collections.abc import Callable
from typing import NamedTuple


class Model(NamedTuple):
    name: str
    hidden: int
    #: Of one expert, if it has any.
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int = 0
    top_k: int = 0


MODELS = [
    Model("Llama-3.2-1B", 2048, 8192, 32, 8, 64),
    Model("Llama-3.2-3B", 3072, 8192, 24, 8, 128),
    Model("Llama-2-7B", 4096, 11_008, 32, 32, 128),
    Model("Llama-3.1-8B", 4096, 14_336, 32, 8, 128),
    Model("Llama-3.1-70B", 8192, 28_672, 64, 8, 128),
    Model("Qwen2.5-0.5B", 896, 4864, 14, 2, 64),
    Model("Qwen2.5-1.5B", 1536, 8960, 12, 2, 128),
    Model("Qwen2.5-7B", 3584, 18_944, 28, 4, 128),
    Model("Qwen2.5-14B", 5120, 13_824, 40, 8, 128),
    Model("Qwen2.5-72B", 8192, 29_568, 64, 8, 128),
    Model("Qwen3-0.6B", 1024, 3072, 16, 8, 128),
    Model("Qwen3-4B", 2560, 9728, 32, 8, 128),
    Model("Qwen3-8B", 4096, 12_288, 32, 8, 128),
    Model("Qwen3-32B", 5120, 25_600, 64, 8, 128),
    Model("Mistral-Small-24B", 5120, 32_768, 32, 8, 128),
    Model("Gemma-2-9B", 3584, 14_336, 16, 8, 256),
    Model("Gemma-3-4B", 2560, 10_240, 8, 4, 256),
    Model("Gemma-3-27B", 5376, 21_504, 32, 16, 128),
    Model("Phi-3-mini", 3072, 8192, 32, 32, 96),
    Model("Phi-4", 5120, 17_920, 40, 10, 128),
    Model("GLM-4-9B", 4096, 13_696, 32, 2, 128),
    Model("Mixtral-8x7B", 4096, 14_336, 32, 8, 128, 8, 2),
    Model("Mixtral-8x22B", 6144, 16_384, 48, 8, 128, 8, 2),
    Model("OLMoE-1B-7B", 2048, 1024, 16, 16, 128, 64, 8),
    Model("Qwen3-30B-A3B", 2048, 768, 32, 4, 128, 128, 8),
    Model("Qwen3-235B-A22B", 4096, 1536, 64, 4, 128, 128, 8),
    Model("Qwen3-Next-80B-A3B", 2048, 512, 16, 2, 256, 512, 10),
    Model("GLM-4.5-Air", 4096, 1408, 96, 8, 128, 128, 8),
    Model("Llama-4-Scout", 5120, 8192, 40, 8, 128, 16, 1),
    Model("gpt-oss-20b", 2880, 2880, 64, 8, 64, 32, 4),
]
MOST_TOKENS = 16_384


def draw_model(draw: random.Random, wanted: Callable[[Model], object] = bool) -> Model:
    """One GPU's share of it, under tensor parallelism."""
    model = draw.choice([model for model in MODELS if wanted(model)])
    gpus = draw.choice([count for count in (1, 2, 4, 8) if _can_split(model, count)])
    return model._replace(
        name=model.name + f" / {gpus}" * (gpus > 1),
        intermediate=model.intermediate // gpus,
        heads=model.heads // gpus,
        kv_heads=max(1, model.kv_heads // gpus),  # or each GPU has a copy of one
    )


def draw_size(draw: random.Random, most: int) -> int:
    """From 1, uniform in its logarithm."""
    return min(most, int((most + 1) ** draw.random()))


def _can_split(model: Model, gpus: int) -> bool:
    """The engines' FP8 products need widths that are multiples of 16."""
    shares_kv = model.kv_heads % gpus == 0 or gpus % model.kv_heads == 0
    return shares_kv and model.heads % gpus == 0 and model.intermediate % (16 * gpus) == 0
