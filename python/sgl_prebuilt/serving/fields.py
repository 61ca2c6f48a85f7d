"""Reads a request's JSON so that nothing in it is dropped in silence."""

import json
import logging
from collections.abc import Mapping
from typing import Any

_MAX_LOGGED_KEYS = 1000
_logged: set[str] = set()

#: Options of SGLang's and OpenAI's that are not supported. Null is as good as absent, and so are
#: these values, at which each does nothing. sglang-router sends many of them unasked.
_INERT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        """audio audio_data bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room
        cache_salt conversation_id custom_labels custom_logit_processor decode_tp_size
        disagg_prefill_dp_rank extra_key function_call functions images_config input_embeds lora_id
        lora_path max_dynamic_patch max_thinking_tokens metadata min_dynamic_patch mm_hashes
        positional_embed_overrides prediction reasoning_effort routing_key session_id
        session_params suffix task token_ids_logprob tools video_data web_search_options""".split(),  # noqa: SIM905
        ("", [], {}),
    ),
    **dict.fromkeys(
        """background continue_final_message echo no_logs require_reasoning return_bytes
        return_cached_tokens_details return_entropy return_hidden_states return_indexer_topk
        return_logprob return_meta_info return_prompt_token_ids return_routed_experts
        return_sampling_mask return_text_in_logprobs return_token_ids routed_experts_start_len store
        top_logprobs top_logprobs_num use_audio_in_video""".split(),  # noqa: SIM905
        (False,),
    ),
    **dict.fromkeys(("log_metrics", "separate_reasoning", "stream_reasoning"), (True,)),
    "best_of": (1,),
    "parallel_tool_calls": (True, False),
    "priority": (0,),
    "logprob_start_len": (-1, 0),
    "logprobs": (False,),
    "modalities": ([], ["text"], ["image"]),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}
#: They say who asks, and of what; there is one model, and no accounts.
_LABELS = ("model", "user")


class Fields:
    """A JSON object, from which a route takes what it understands."""

    def __init__(self, given: Any, name: str = "") -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"{name or 'the body'} must be a JSON object, got {_show(given)}")
        self._left, self._prefix = dict(given), f"{name}." if name else ""

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            return cls(json.loads(body))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None

    def take(self, key: str) -> Any:
        return self._left.pop(key, None)

    def take_typed(self, key: str, kind: type, wording: str) -> Any:
        value = self.take(key)
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{self._prefix}{key} must be {wording}, got {_show(value)}")
        return value

    def take_flag(self, key: str) -> bool:
        return bool(self.take_typed(key, bool, "true or false"))

    def finish(self) -> None:
        """Refuses what is known and unsupported, and logs what is unknown."""
        for key, value in self._left.items():
            if key in _INERT:
                if value is not None and value not in _INERT[key]:
                    raise ValueError(f"{self._prefix}{key} = {_show(value)} is not supported")
            elif key not in _LABELS:
                log_unknown_key(self._prefix + key)


def log_unknown_key(key: str) -> None:
    key = key[:100]
    if key not in _logged and len(_logged) < _MAX_LOGGED_KEYS:
        _logged.add(key)
        logging.getLogger("sgl_prebuilt").warning("ignoring the unknown request key %r", key)


def _show(value: Any) -> str:
    return json.dumps(value)[:100]
