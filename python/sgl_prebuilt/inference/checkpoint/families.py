"""What sets each supported family of models apart from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields


@dataclass(frozen=True)
class Family:
    architecture: str
    #: For the keys that config.json leaves out, where transformers' defaults are not Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    activation_key: str = "hidden_act"
    #: The keys that can give projections a bias. The family does not read the others.
    bias_keys: tuple[str, ...] = ("attention_bias",)
    always_qkv_bias: bool = False
    qk_norm: bool = False
    #: Norms scale by `1 + weight`, and also follow attention and the MLP.
    gemma_norms: bool = False
    sinks: bool = False
    #: Whether trained models' hidden states pass fp16's range, whatever their checkpoints say.
    overflows_fp16: bool = False
    #: Whether a layer has the sliding window, by its index. None for a family with no windows.
    slides: Callable[[JsonFields, int], bool] | None = None
    #: A key that must be true for there to be a window.
    window_switch: str | None = None
    #: Whether `layer_types` can overrule `slides`.
    reads_layer_types: bool = True
    rope_theta: float = 10_000
    #: For a config with neither `rope_scaling` nor `rope_parameters`.
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    #: Set if the layers with a window have RoPE settings of their own.
    window_rope_theta: float | None = None


_QWEN3 = Family(
    "Qwen3ForCausalLM",
    {"max_position_embeddings": 32_768, "sliding_window": 4096},
    qk_norm=True,
    slides=lambda config, layer: layer >= config.number("max_window_layers", 28),
    window_switch="use_sliding_window",
)
_MISTRAL = Family(
    "MistralForCausalLM",
    {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    bias_keys=(),
    slides=lambda config, layer: True,
)

#: By `model_type`.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", bias_keys=("attention_bias", "mlp_bias")),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, architecture="MinistralForCausalLM"),
    "qwen2": replace(
        _QWEN3, architecture="Qwen2ForCausalLM", bias_keys=(), always_qkv_bias=True, qk_norm=False
    ),
    "qwen3": replace(_QWEN3, defaults={**_QWEN3.defaults, "head_dim": 128}),
    "qwen3_moe": replace(
        _QWEN3,
        architecture="Qwen3MoeForCausalLM",
        slides=lambda config, layer: True,
        reads_layer_types=False,
    ),
    "granitemoe": Family("GraniteMoeForCausalLM"),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        # The published models that take images leave out most of these.
        {
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        activation_key="hidden_activation",
        qk_norm=True,
        gemma_norms=True,
        overflows_fp16=True,
        slides=lambda config, layer: (layer + 1) % config.count("sliding_window_pattern", 6) != 0,
        rope_theta=1_000_000,
        window_rope_theta=10_000,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "attention_bias": True,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
        },
        sinks=True,
        slides=lambda config, layer: layer % 2 == 0,
        rope_theta=150_000,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    ),
}


@dataclass(frozen=True)
class VisionFamily:
    """A model with a vision tower. Its `text_config` describes one of FAMILIES."""

    architecture: str
    text_type: str
    tied_by_default: bool
    #: The default `image_token_id`. None if the engine runs the model on text alone.
    image_token: int | None


VISION_FAMILIES = {
    "idefics3": VisionFamily("Idefics3ForConditionalGeneration", "llama", False, 128_257),
    "gemma3": VisionFamily("Gemma3ForConditionalGeneration", "gemma3_text", True, None),
}


def find_family(config: JsonFields) -> Family:
    name, classes = config.fields.get("model_type"), config.fields.get("architectures") or []
    family = FAMILIES.get(name) if isinstance(name, str) else None
    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    if family is None or (classes and family.architecture.lower() not in str(classes).lower()):
        supported = [f.architecture for f in FAMILIES.values()]
        supported += [f.architecture for f in VISION_FAMILIES.values()]
        raise CheckpointError(
            f"{config.origin}: unsupported architecture (model_type {name!r:.100}, "
            f"architectures {classes!s:.200}); the supported ones are {', '.join(supported)}"
        )
    return family
