"""Reads config.json, and refuses whatever the model would otherwise get silently wrong."""

from dataclasses import dataclass, replace
from pathlib import Path

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields, read_settings
from sgl_prebuilt.inference.checkpoint.quantization import Quantization, read_quantization
from sgl_prebuilt.inference.checkpoint.rope import Rope, read_rope
from sgl_prebuilt.ops.attention.paged_cache import MAX_HEAD_DIM
from sgl_prebuilt.ops.moe.moe_alignment import MAX_EXPERTS

_MAX_LAYERS = 4096
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_UNSUPPORTED = {
    "per_layer_config": "settings that differ by layer are not supported",
    "configuration_files": "only config.json is read",
    "transformers_weights": "the weights must be in model.safetensors or pytorch_model.bin",
}


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    intermediate: int
    renormalize: bool
    #: The layers that have experts; the others have a dense MLP.
    layers: frozenset[int]


@dataclass(frozen=True)
class Multipliers:
    """Scale factors that Granite configures. The other families use the defaults."""

    attention: float
    embedding: float = 1.0
    residual: float = 1.0
    logits_divisor: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    family: str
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
    moe: MoeConfig | None
    multipliers: Multipliers
    eos_ids: frozenset[int]
    #: The dtype that the checkpoint says it has, such as "bfloat16"; empty if it does not say.
    saved_dtype: str
    #: The token that stands for an image feature, in a model that takes images.
    image_token: int | None
    quantization: Quantization | None

    @property
    def attention_weights(self) -> int:
        """The number of parameters in a layer's four attention matrices."""
        return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim

    @property
    def vocabulary_weights(self) -> int:
        """The number of parameters in the embedding and the head, which are never quantised."""
        return (1 if self.tied else 2) * self.vocabulary * self.hidden

    @property
    def matrix_weights(self) -> int:
        """The number of parameters in all the matrices, which is nearly the whole model."""
        sparse = len(self.moe.layers) if self.moe else 0
        experts = self.moe.experts * (3 * self.moe.intermediate + 1) if self.moe else 0
        rows = sparse * experts + (self.layers - sparse) * 3 * self.intermediate
        return self.vocabulary_weights + rows * self.hidden + self.layers * self.attention_weights


def read_config(folder: Path) -> ModelConfig:
    whole = config = read_settings(folder / "config.json")
    image_token = None
    if whole.fields.get("model_type") == "idefics3":
        config, image_token = _language_model(whole), whole.count("image_token_id", 128_257)
    _refuse_unsupported(whole)
    _refuse_unsupported(config)
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder} has an adapter_config.json, and adapters are not supported; "
            "merge the adapter into the weights, or remove it"
        )
    family = _family(config)
    qwen = family.startswith("qwen")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", 128 if family == "qwen3" else hidden // heads)
    layers = config.count("num_hidden_layers")
    if layers > _MAX_LAYERS:
        config.refuse("num_hidden_layers", f"the limit is {_MAX_LAYERS}")
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        config.refuse(
            "head_dim", f"a head's size ({head_dim}) must be even, at most {MAX_HEAD_DIM}"
        )
    _refuse_sliding_window(config, family, layers)

    attention_bias = family != "qwen2" and config.flag("attention_bias")
    max_positions = config.count("max_position_embeddings", 32_768 if qwen else 2048)
    rope = read_rope(config, head_dim, max_positions)
    if not qwen and "layer_types" not in config.fields:
        # transformers would attend only within the window. Limit the context to it, to match.
        for key in ("sliding_window", "attention_chunk_size"):
            window = config.count(key) if config.fields.get(key) else rope.context_length
            rope = replace(rope, context_length=min(rope.context_length, window))
    generation = read_settings(folder / "generation_config.json", optional=True)
    return ModelConfig(
        family=family,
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
        qk_norm=family.startswith("qwen3"),
        tied=config.flag("tie_word_embeddings"),
        rope=rope,
        moe=_moe(config, family, layers),
        multipliers=_multipliers(config, family, head_dim),
        eos_ids=frozenset(i for s in (whole, config, generation) for i in s.ids("eos_token_id")),
        saved_dtype=str(config.fields.get("dtype", config.fields.get("torch_dtype", ""))),
        image_token=image_token,
        quantization=read_quantization(folder, whole, config),
    )


def read_generation_settings(folder: Path) -> JsonFields:
    """Older checkpoints keep them in config.json."""
    own = folder / "generation_config.json"
    return read_settings(own if own.exists() else folder / "config.json")


def _refuse_unsupported(config: JsonFields) -> None:
    for key, reason in _UNSUPPORTED.items():
        if config.fields.get(key):
            config.refuse(key, reason)
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "bidirectional attention is not supported")


def _language_model(config: JsonFields) -> JsonFields:
    """SmolVLM's text_config. Its class has another name, but is an ordinary Llama."""
    text = {"model_type": "llama", **config.section("text_config"), "architectures": None}
    shared = {key: config.fields[key] for key in ("dtype", "torch_dtype") if key in config.fields}
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings")}
    return JsonFields(f"{config.origin}: text_config", text | shared | tied)


def _family(config: JsonFields) -> str:
    family = config.fields.get("model_type")
    classes = config.fields.get("architectures") or []
    expected = _CLASSES.get(family) if isinstance(family, str) else None
    # Early Llama checkpoints spell the class LLaMAForCausalLM.
    if expected is None or (classes and expected.lower() not in str(classes).lower()):
        raise CheckpointError(
            f"{config.origin}: unsupported architecture (model_type {family!r:.100}, "
            f"architectures {classes!s:.200}); the supported ones are "
            f"{', '.join(_CLASSES.values())}, Idefics3ForConditionalGeneration"
        )
    return str(family)


def _moe(config: JsonFields, family: str, layers: int) -> MoeConfig | None:
    if not family.endswith("moe"):
        return None
    config.choice("hidden_act", ["silu", "swish"], "silu")
    key = "num_experts" if "num_experts" in config.fields else "num_local_experts"
    experts, top_k = config.count(key), config.count("num_experts_per_tok")
    if not top_k <= experts <= MAX_EXPERTS:
        config.refuse(key, f"it must be from num_experts_per_tok ({top_k}) to {MAX_EXPERTS}")
    if family == "granitemoe":
        return MoeConfig(
            experts, top_k, config.count("intermediate_size"), True, frozenset(range(layers))
        )
    step = config.count("decoder_sparse_step", 1)
    sparse = frozenset(range(step - 1, layers, step)).difference(config.ids("mlp_only_layers"))
    return MoeConfig(
        experts, top_k, config.count("moe_intermediate_size"), config.flag("norm_topk_prob"), sparse
    )


def _multipliers(config: JsonFields, family: str, head_dim: int) -> Multipliers:
    if family != "granitemoe":
        return Multipliers(attention=head_dim**-0.5)
    keys = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    return Multipliers(*(float(config.positive(key, 1)) for key in keys))


def _refuse_sliding_window(config: JsonFields, family: str, layers: int) -> None:
    reason = "sliding-window attention is not supported"
    full = ["full_attention"] * layers
    if config.fields.get("layer_types", full) != full:
        config.refuse("layer_types", f"{reason}, so all {layers} must be full_attention")
    if family.startswith("qwen") and config.flag("use_sliding_window"):
        by_depth = "layer_types" not in config.fields
        if family == "qwen3_moe" or (by_depth and config.number("max_window_layers", 28) < layers):
            config.refuse("use_sliding_window", reason)
