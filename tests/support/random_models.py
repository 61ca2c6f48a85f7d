"""Seeded random models of real shapes, made by transformers."""

import torch
import transformers

from sgl_prebuilt.bench.shapes import SHAPES, shape

_GRANITE = {
    "vocab_size": 49_155,
    "tie_word_embeddings": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,  # trained weights have 1/64, which would make these ones blunt
    "logits_scaling": 6.0,
}
_A3B = {
    "vocab_size": 151_936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
REAL_SHAPES = {
    **{name: SHAPES[name] for name in ("llama-3.2-1b", "qwen3-0.6b")},
    "granite-3.1-1b-a400m": shape("granitemoe", 1024, 512, 24, (16, 8, 64), **_GRANITE),
    "qwen3-30b-a3b-4-layers": shape("qwen3_moe", 2048, 6144, 4, (32, 4, 128), **_A3B),
    "gemma-3-1b-6-layers": shape("gemma3_text", 1152, 6912, 6, (4, 1, 256), sliding_window=64),
    "gpt-oss-20b-2-layers": shape(
        "gpt_oss", 2880, 2880, 2, (64, 8, 64), vocab_size=32_000, num_local_experts=8
    ),
}


@torch.no_grad()
def random_model(settings, dtype, device):
    """Attention scores have a deviation near 3, so that a wrong position or page shows.

    No tensor keeps an initial value of all zeros or all ones, which would hide its loss.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        gain = (
            1.7 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1.0
        )
        if name.endswith(("mlp.gate.weight", "router.weight", "router.layer.weight")):
            gain = 2.0  # as in trained routers, a few of the chosen experts get most of the weight
        if "norm" in name:
            parameter.normal_(gain - config.model_type.startswith("gemma"), 0.1)  # Gemma adds 1
        elif name.endswith("sinks"):
            parameter.normal_(4, 2)  # near the highest scores, so that they take much of the weight
        elif name.endswith("bias"):
            parameter.normal_(0, 0.3)
        else:
            parameter.normal_(0, gain * parameter.shape[-1] ** -0.5)
    return model
