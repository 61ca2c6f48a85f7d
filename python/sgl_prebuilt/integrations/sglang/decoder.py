"""Replaces the `forward` of SGLang's stack of decoder layers with one on the engine's layers."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, parse_config
from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields
from sgl_prebuilt.inference.model.layers import Norm, make_layers
from sgl_prebuilt.integrations.sglang.attention import Extend, Step, prefill
from sgl_prebuilt.integrations.sglang.cache import CacheLayout
from sgl_prebuilt.integrations.sglang.formats import BLOCK_FP8
from sgl_prebuilt.integrations.sglang.weights import BorrowedWeights


class _Architecture(NamedTuple):
    #: Where the module with the embedding, the layers and the last norm is.
    body: str = "model"
    is_text_only: bool = True


#: By SGLang's class.
_ARCHITECTURES = dict.fromkeys(
    (
        *("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"),
        *("Qwen3MoeForCausalLM", "GraniteMoeForCausalLM", "Gemma3ForCausalLM", "GptOssForCausalLM"),
    ),
    _Architecture(),
) | {"Gemma3ForConditionalGeneration": _Architecture("language_model.model", False)}
#: With more tokens, SGLang gives weights in FP8 blocks to DeepGEMM, which we do not claim to beat.
_MOST_BLOCK_FP8_TOKENS = 64


class FusedDecoder:
    def __init__(self, model: Any, model_config: Any) -> None:
        """Takes a model with no weights yet. If it raises, SGLang can still load and run it."""
        kind = type(model)
        if kind.__name__ not in _ARCHITECTURES or not kind.__module__.startswith("sglang."):
            family = model_config.hf_config.model_type
            raise UnsupportedError(f"the architecture {kind.__name__} ({family}) is not supported")
        self._name, architecture = kind.__name__, _ARCHITECTURES[kind.__name__]
        self._body = model.get_submodule(architecture.body)
        self._attentions = [layer.self_attn for layer in self._body.layers]
        self._config = config = _describe(model_config.hf_config, self._attentions)
        self._layout = CacheLayout(
            config.kv_heads, config.head_dim, model_config.dtype, architecture.is_text_only
        )
        self._context_length: int = model_config.context_len
        self._weights = weights = BorrowedWeights(self._body, model_config.dtype)
        self._borrow()
        weights.check_all_taken()
        _require_plain_modules(self._body)
        self._embed, self._their_forward = self._body.embed_tokens, self._body.forward
        # SGLang's embedding has Gemma's scale, but not Granite's.
        self._scale = config.multipliers.embedding if config.family == "granitemoe" else 1
        self.has_four_bits = weights.has_four_bits
        hands_over = BLOCK_FP8 in weights.formats and not self.has_four_bits
        self._most_tokens = _MOST_BLOCK_FP8_TOKENS if hands_over else math.inf
        weights.intercept_processing()

    def take_over(self) -> None:
        """Once the weights are loaded."""
        self._weights.is_loaded = True
        self._borrow()
        self._cos_sin = self._rope_tables()
        self._body.forward = self.forward

    def summary(self) -> str:
        formats = " and ".join(sorted(self._weights.formats))
        line = f"replaced the {len(self._layers)} decoder layers of {self._name} ({formats})"
        most = self._most_tokens
        return line + f", in steps of up to {most} tokens" * (most < math.inf)

    def why_no_updates(self) -> str | None:
        """SGLang is about to update the weights, unless this refuses."""
        if self._weights.is_quantised:
            return "sgl-prebuilt's plugin cannot update quantised weights; start SGLang without it"
        self._may_be_stale = True  # a custom loader can give a parameter other memory
        return None

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """SGLang reads these parameters' names."""
        if len(positions) > self._most_tokens:
            given = input_ids, positions, forward_batch, input_embeds
            theirs: Tensor = self._their_forward(*given, **others)
            return theirs
        if self._may_be_stale:
            self._borrow()
        # Before the embedding, since decode attention reads the step's tensors early.
        step = Step(forward_batch, positions, self._layout)
        x = self._embed(input_ids) if input_embeds is None else input_embeds.clone()
        if self._scale != 1:
            x *= self._scale
        for layer, attention, cos_sin in zip(
            self._layers, self._attentions, self._cos_sin, strict=True
        ):
            layer.finish(x, layer.attention(x, *step.for_layer(attention), cos_sin))
        return self._norm(x)

    def prefill_attention(self, call: Extend) -> Tensor | None:
        """None leaves the call to SGLang's backend."""
        # If long steps run SGLang's own layers, the call may be theirs, with other shapes.
        if self._most_tokens < math.inf or not self._layout.suits(call.backend):
            return None
        return prefill(call, self._layout, self._layers[call.core.layer_id].attention.heads)

    def _borrow(self) -> None:
        self._layers = make_layers(self._config, self._weights)
        self._norm = Norm(self._config, self._weights, "norm", self._config.hidden)
        self._may_be_stale = False

    def _rope_tables(self) -> list[Tensor]:
        """SGLang's own, except that its tables for Gemma lack the scaling of the global layers."""
        if self._config.family == "gemma3_text":
            return self._config.cos_sin_caches(self._context_length + 2, self._norm.weight.device)
        return [attention.rotary_emb.cos_sin_cache.float() for attention in self._attentions]


def _require_plain_modules(body: torch.nn.Module) -> None:
    for name, module in body.named_modules():
        is_foreign = not type(module).__module__.startswith(("sglang.", "torch."))
        if is_foreign or module._forward_hooks or module._forward_pre_hooks:
            raise UnsupportedError(f"{name} has been replaced, or has a hook")


def _describe(hf_config: Any, attentions: list[Any]) -> ModelConfig:
    """The windows are SGLang's, since its cache may drop the tokens outside them."""
    config = parse_config(JsonFields("the model's config", hf_config.to_dict()))
    if len(attentions) != config.layers:
        raise UnsupportedError(f"SGLang made {len(attentions)} of the {config.layers} layers")
    for index, attention in enumerate(attentions):
        core, rotary = attention.attn, attention.rotary_emb
        if not (
            (core.tp_q_head_num, core.tp_k_head_num) == (config.heads, config.kv_heads)
            and core.head_dim == rotary.cos_sin_cache.shape[1] == config.head_dim
            and rotary.is_neox_style
            and core.logit_cap == 0
            and core.layer_id == index
            and math.isclose(core.scaling, config.multipliers.attention)
        ):
            raise UnsupportedError("SGLang's attention is not the one that the config describes")
    # SGLang counts the keys before the query's own.
    windows = (attention.attn.sliding_window_size + 1 or None for attention in attentions)
    return replace(config, windows=tuple(windows))
