"""Seeded random models of real shapes, made by transformers."""

from typing import Any

import torch
import transformers


def _shape(
    hidden: int, intermediate: int, layers: int, heads: tuple[int, int, int], vocabulary: int
) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocabulary,
        "max_position_embeddings": 32_768,
    }


_TIED = {"tie_word_embeddings": True}
_GRANITE = {
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,  # trained weights have 1/64, which would make these ones blunt
    "logits_scaling": 6.0,
}
_A3B = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES = {
    "llama-3.2-1b": ("llama", _shape(2048, 8192, 16, (32, 8, 64), 128_256) | _TIED),
    "llama-3.1-8b": ("llama", _shape(4096, 14_336, 32, (32, 8, 128), 128_256)),
    "qwen3-0.6b": ("qwen3", _shape(1024, 3072, 28, (16, 8, 128), 151_936) | _TIED),
    "granite-3.1-1b-a400m": (
        "granitemoe",
        _shape(1024, 512, 24, (16, 8, 64), 49_155) | _TIED | _GRANITE,
    ),
    "qwen3-30b-a3b-4-layers": ("qwen3_moe", _shape(2048, 6144, 4, (32, 4, 128), 151_936) | _A3B),
}


@torch.no_grad()
def random_model(family: str, settings: dict[str, Any], dtype: torch.dtype, device: str) -> Any:
    """Attention scores have a deviation near 3, so that a wrong position or page shows.

    No tensor keeps an initial value of all zeros or all ones, which would hide its loss.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        gain = (
            1.7 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1.0
        )
        if name.endswith(("mlp.gate.weight", "router.weight", "router.layer.weight")):
            gain = 2.0  # as in trained routers, a few of the chosen experts get most of the weight
        if "norm" in name:
            parameter.normal_(gain, 0.1)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.3)
        else:
            parameter.normal_(0, gain * parameter.shape[-1] ** -0.5)
    return model
