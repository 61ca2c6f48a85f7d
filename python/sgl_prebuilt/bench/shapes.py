"""The shapes of some real models, as config.json has them, for running with random weights."""

from typing import Any


def shape(
    family: str,
    hidden: int,
    intermediate: int,
    layers: int,
    heads: tuple[int, int, int],
    **others: Any,
) -> dict[str, Any]:
    """`heads` is the query heads, the KV heads and their size."""
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "max_position_embeddings": 32_768,
        **others,
    }


SHAPES = {
    "llama-3.2-1b": shape(
        "llama", 2048, 8192, 16, (32, 8, 64), vocab_size=128_256, tie_word_embeddings=True
    ),
    "llama-3.1-8b": shape("llama", 4096, 14_336, 32, (32, 8, 128), vocab_size=128_256),
    "llama-3.1-8b-int4": shape(
        *("llama", 4096, 14_336, 32, (32, 8, 128)),
        vocab_size=128_256,
        # Other engines have no defaults for the last two.
        quantization_config={
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "sym": True,
            "desc_act": False,
        },
    ),
    "qwen3-0.6b": shape(
        "qwen3", 1024, 3072, 28, (16, 8, 128), vocab_size=151_936, tie_word_embeddings=True
    ),
    "gemma-3-12b": shape(
        "gemma3_text", 3840, 15_360, 48, (16, 8, 256), vocab_size=262_208, sliding_window=1024
    ),
    "gpt-oss-20b": shape(
        *("gpt_oss", 2880, 2880, 24, (64, 8, 64)),
        vocab_size=201_088,
        num_local_experts=32,
        swiglu_limit=7.0,
        quantization_config={"quant_method": "mxfp4"},
    ),
}
