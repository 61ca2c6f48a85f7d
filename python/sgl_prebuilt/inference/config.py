"""Reads config.json, and refuses whatever the model would otherwise get silently wrong."""

from dataclasses import dataclass
from pathlib import Path

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint import read_json
from sgl_prebuilt.inference.rope import Rope, read_rope
from sgl_prebuilt.inference.settings import Settings
from sgl_prebuilt.ops.decode_attention import MAX_HEAD_DIM

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    activation: str
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    rope: Rope
    eos_ids: frozenset[int]
    #: The dtype that the checkpoint says it has, such as "bfloat16"; empty if it does not say.
    saved_dtype: str


def read_config(folder: Path) -> ModelConfig:
    config = _settings(folder / "config.json")
    family = _family(config)
    qwen = family.startswith("qwen")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", 128 if family == "qwen3" else hidden // heads)
    layers = config.count("num_hidden_layers")
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        config.refuse(
            "head_dim", f"a head's size ({head_dim}) must be even, at most {MAX_HEAD_DIM}"
        )
    if config.section("quantization_config"):
        config.refuse("quantization_config", "quantised checkpoints are not supported")
    if qwen:
        _refuse_sliding_window(config, layers)

    attention_bias = family != "qwen2" and config.flag("attention_bias")
    max_positions = config.count("max_position_embeddings", 32_768 if qwen else 2048)
    generation = _settings(folder / "generation_config.json", optional=True)
    return ModelConfig(
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=float(config.number("rms_norm_eps", 1e-6)),
        activation=_ACTIVATIONS[config.choice("hidden_act", list(_ACTIVATIONS), "silu")],
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied=config.flag("tie_word_embeddings"),
        rope=read_rope(config, head_dim, max_positions),
        eos_ids=frozenset(config.ids("eos_token_id") + generation.ids("eos_token_id")),
        saved_dtype=str(config.fields.get("dtype", config.fields.get("torch_dtype", ""))),
    )


def _settings(path: Path, *, optional: bool = False) -> Settings:
    return Settings(str(path), read_json(path, optional=optional))


def _family(config: Settings) -> str:
    family = config.fields.get("model_type")
    classes = config.fields.get("architectures") or []
    expected = _CLASSES.get(family) if isinstance(family, str) else None
    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    if expected is None or (classes and expected.lower() not in str(classes).lower()):
        raise CheckpointError(
            f"{config.origin}: unsupported architecture (model_type {family!r}, architectures "
            f"{classes}); the supported ones are {', '.join(_CLASSES.values())}"
        )
    return str(family)


def _refuse_sliding_window(config: Settings, layers: int) -> None:
    reason = "sliding-window attention is not supported"
    if "layer_types" in config.fields:
        if config.fields["layer_types"] != ["full_attention"] * layers:
            config.refuse("layer_types", f"{reason}, so all {layers} must be full_attention")
    elif config.flag("use_sliding_window") and config.number("max_window_layers", 28) < layers:
        config.refuse("use_sliding_window", reason)
