"""Reads config.json, and refuses whatever the model would otherwise get silently wrong."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.families import VISION_FAMILIES, VisionFamily, find_family
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields, read_settings
from sgl_prebuilt.inference.checkpoint.quantization import (
    Quantization,
    read_kv_cache_scheme,
    read_quantization,
)
from sgl_prebuilt.inference.checkpoint.rope import Rope, read_ropes
from sgl_prebuilt.inference.checkpoint.windows import read_windows, unwindowed_limit
from sgl_prebuilt.ops.attention.paged_cache import MAX_HEAD_DIM
from sgl_prebuilt.ops.moe.moe_alignment import MAX_EXPERTS

_MAX_LAYERS = 4096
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
    "attn_logit_softcapping": "soft-capping is not supported",
    "final_logit_softcapping": "soft-capping is not supported",
    "use_bidirectional_attention": "bidirectional attention is not supported",
}


class Swiglu(NamedTuple):
    """The experts' activation, as `fused_moe_4bit` takes it. The defaults are plain SiLU."""

    gate_alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    top_k: int
    intermediate: int
    renormalize: bool
    #: The layers that have experts; the others have a dense MLP.
    layers: frozenset[int]
    swiglu: Swiglu


@dataclass(frozen=True)
class Multipliers:
    """Scale factors of Granite and Gemma. The other families use the defaults."""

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
    #: Norms scale by `1 + weight`, and also follow attention and the MLP.
    gemma_norms: bool
    sinks: bool
    tied: bool
    #: For each layer, how many keys a query sees; None for all.
    windows: tuple[int | None, ...]
    #: For each layer.
    ropes: tuple[Rope, ...]
    context_length: int
    moe: MoeConfig | None
    multipliers: Multipliers
    #: Whether a GPU runs it in fp16 by default, and not in bf16.
    prefers_fp16: bool
    #: Whether the checkpoint also holds a vision tower.
    has_vision: bool
    #: The token that stands for an image feature, in a model that takes images.
    image_token: int | None
    eos_ids: frozenset[int] = frozenset()
    quantization: Quantization | None = None
    #: What the checkpoint says that its KV cache's scales are for, such as "fp8".
    kv_cache_scheme: str | None = None

    def cos_sin_caches(self, positions: int, device: torch.device) -> list[torch.Tensor]:
        """For each layer. Layers with the same RoPE share one."""
        tables = {rope: rope.cos_sin_cache(positions, device) for rope in set(self.ropes)}
        return [tables[rope] for rope in self.ropes]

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
    whole = read_settings(folder / "config.json")
    model, text = parse_config(whole), _decoder_settings(whole)
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder} has an adapter_config.json, and adapters are not supported; "
            "merge the adapter into the weights, or remove it"
        )
    generation = read_settings(folder / "generation_config.json", optional=True)
    return replace(
        model,
        eos_ids=frozenset(i for s in (whole, text, generation) for i in s.ids("eos_token_id")),
        quantization=read_quantization(folder, whole, text),
        kv_cache_scheme=read_kv_cache_scheme(folder, whole, text),
    )


def parse_config(whole: JsonFields) -> ModelConfig:
    """The architecture alone: the fields that depend on a checkpoint's other files are empty."""
    config, vision = _decoder_settings(whole), _vision_family(whole)
    image_token = None
    if vision and vision.image_token:
        image_token = whole.count("image_token_id", vision.image_token)
    family, name = find_family(config), config.fields["model_type"]
    _refuse_unsupported(whole)
    _refuse_unsupported(config)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads)
    layers = config.count("num_hidden_layers")
    if layers > _MAX_LAYERS:
        config.refuse("num_hidden_layers", f"the limit is {_MAX_LAYERS}")
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        config.refuse(
            "head_dim", f"a head's size ({head_dim}) must be even, at most {MAX_HEAD_DIM}"
        )

    windows = read_windows(config, family, layers)
    full_rope, window_rope = read_ropes(config, family, head_dim)
    ropes = tuple(window_rope if window else full_rope for window in windows)
    biases = [key for key in family.bias_keys if config.flag(key)]
    saved_dtype = config.fields.get("dtype", config.fields.get("torch_dtype"))
    return ModelConfig(
        family=name,
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=float(config.number("rms_norm_eps", 1e-6)),
        activation=_ACTIVATIONS[config.choice(family.activation_key, list(_ACTIVATIONS), "silu")],
        qkv_bias=family.always_qkv_bias or "attention_bias" in biases,
        output_bias="attention_bias" in biases,
        mlp_bias="mlp_bias" in biases,
        qk_norm=family.qk_norm,
        gemma_norms=family.gemma_norms,
        sinks=family.sinks,
        tied=config.flag("tie_word_embeddings"),
        windows=windows,
        ropes=ropes,
        context_length=unwindowed_limit(config, family, min(r.context_length for r in ropes)),
        moe=_moe(config, name, layers),
        multipliers=_multipliers(config, name, hidden, head_dim),
        prefers_fp16=saved_dtype in ("float16", "fp16", "half") and not family.overflows_fp16,
        has_vision=vision is not None,
        image_token=image_token,
    )


def read_generation_settings(folder: Path) -> JsonFields:
    """Older checkpoints keep them in config.json."""
    own = folder / "generation_config.json"
    return read_settings(own if own.exists() else folder / "config.json")


def _vision_family(whole: JsonFields) -> VisionFamily | None:
    return VISION_FAMILIES.get(str(whole.fields.get("model_type")))


def _decoder_settings(whole: JsonFields) -> JsonFields:
    vision = _vision_family(whole)
    config = _language_model(whole, vision) if vision else whole
    return config.with_defaults(find_family(config).defaults)


def _refuse_unsupported(config: JsonFields) -> None:
    for key, reason in _UNSUPPORTED.items():
        if config.fields.get(key):
            config.refuse(key, reason)
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "bidirectional attention is not supported")


def _language_model(config: JsonFields, vision: VisionFamily) -> JsonFields:
    """Its class may have another name: SmolVLM's is an ordinary Llama."""
    text = {"model_type": vision.text_type, **config.section("text_config"), "architectures": None}
    shared = {key: config.fields[key] for key in ("dtype", "torch_dtype") if key in config.fields}
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", vision.tied_by_default)}
    return JsonFields(f"{config.origin}: text_config", text | shared | tied)


def _moe(config: JsonFields, family: str, layers: int) -> MoeConfig | None:
    if family not in ("qwen3_moe", "granitemoe", "gpt_oss"):
        return None
    config.choice("hidden_act", ["silu", "swish"], "silu")
    key = "num_experts" if "num_experts" in config.fields else "num_local_experts"
    experts, top_k = config.count(key), config.count("num_experts_per_tok")
    if not top_k <= experts <= MAX_EXPERTS:
        config.refuse(key, f"it must be from num_experts_per_tok ({top_k}) to {MAX_EXPERTS}")
    if family != "qwen3_moe":
        width, swiglu = config.count("intermediate_size"), Swiglu()
        if family == "gpt_oss":
            alpha = float(config.positive("swiglu_alpha", 1.702))
            swiglu = Swiglu(alpha, float(config.positive("swiglu_limit", 7)), up_offset=1.0)
        return MoeConfig(experts, top_k, width, True, frozenset(range(layers)), swiglu)
    step = config.count("decoder_sparse_step", 1)
    sparse = frozenset(range(step - 1, layers, step)).difference(config.ids("mlp_only_layers"))
    width = config.count("moe_intermediate_size")
    return MoeConfig(experts, top_k, width, config.flag("norm_topk_prob"), sparse, Swiglu())


def _multipliers(config: JsonFields, family: str, hidden: int, head_dim: int) -> Multipliers:
    if family == "gemma3_text":
        return Multipliers(config.positive("query_pre_attn_scalar") ** -0.5, embedding=hidden**0.5)
    if family != "granitemoe":
        return Multipliers(attention=head_dim**-0.5)
    keys = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    return Multipliers(*(float(config.positive(key, 1)) for key in keys))
