"""Judges the keys of a request that its route does not read, so that none is dropped in silence."""

import difflib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sgl_prebuilt.inference.requests.sampling_params import SamplingParams

_MAX_IGNORED_KEYS, _MAX_KEY_LENGTH = 64, 64
_EMPTY: tuple[Any, ...] = ("", [], {})


def _each(names: str, inert: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), inert)


#: Options of SGLang 1.0, OpenAI and vLLM that are not supported. Null or empty is as good as
#: absent, and so are these values, at which each does nothing. sglang-router sends many unasked.
_INERT: dict[str, tuple[Any, ...]] = {
    **_each(
        """add_special_tokens annotations audio audio_data bad_words bidir_prefix_len bootstrap_host
        bootstrap_pair_key bootstrap_port bootstrap_room cache_salt chat_template content_hash
        conversation_id custom_labels custom_logit_processor decision_layout decode_tp_size
        disagg_prefill_dp_rank doc_split_options documents enable_thinking encoder_handoff
        encoder_urls extra_body extra_key function_call functions image image_max_dynamic_patch
        image_url images images_config input_embeds kv_hints kv_transfer_params lora_id lora_path
        max_dynamic_patch max_long_side_pixel max_thinking_tokens min_dynamic_patch
        mm_content_hashes mm_hashes mm_processor_kwargs mm_routing_labels moderation
        multi_item_delimiter_indices num_items_assigned parameters positional_embed_overrides
        prediction prompt_embeds prompt_logprobs reasoning reasoning_content reasoning_effort
        refusal routing_key sampling_logprobs_mode session_id session_params structured_outputs
        suffix task thinking token_ids_logprob token_ids_logprob_rows token_indices_to_pool
        tool_call_id tool_calls tools video_config video_data video_max_dynamic_patch watermark
        web_search_options""",
        (),
    ),
    **_each(
        """background continue_final_message continuous_usage_stats echo include_internal_content
        include_stop_str_in_output logprobs need_wait_for_mm_inputs no_logs prefix require_reasoning
        return_bytes return_cached_tokens_details return_entropy return_flat_raw_output_top_logprobs
        return_flat_raw_sampling_mask return_flat_raw_top_logprobs return_hidden_states
        return_indexer_topk return_input_ids_in_sglext return_logprob return_meta_info
        return_output_ids_in_sglext return_prompt_token_ids return_routed_experts
        return_sampling_mask return_spec_tokens_details return_text_in_logprobs return_token_ids
        routed_experts_start_len store top_logprobs top_logprobs_num use_audio_in_video""",
        (False,),
    ),
    **_each(
        """add_generation_prompt do_sample log_metrics separate_reasoning
        spaces_between_special_tokens stream_reasoning""",
        (True,),
    ),
    **_each("beam_width best_of length_penalty num_beams stream_interval typical_p", (1,)),
    # Each of these only shapes something that is refused by itself.
    **_each(
        "parallel_tool_calls return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64",
        (True, False),
    ),
    # The engine refuses these, unless they come in a place where it would not see them.
    **_each("frequency_penalty min_new_tokens min_p min_tokens presence_penalty", (0,)),
    **_each("n repetition_penalty", (1,)),
    "logprob_start_len": (-1, 0),
    "modalities": ([], ["text"], ["image"], "image", "multi-images"),
    "phase": ("final_answer",),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "verbosity": ("medium",),
}
#: Labels and hints, which cannot change an answer. There is one model, and no accounts.
_LABELS = _each(
    """cache_control detail external_trace_header http_worker_ipc include_obfuscation metadata
    model parsed prompt_cache_breakpoint prompt_cache_key prompt_cache_options
    prompt_cache_retention received_time safety_identifier service_tier user""",
    (),
)
#: A key that no list names is taken for an option if it has one of these words.
_OPTION_WORDS = _each(
    """adapter beam beams bias decoding grammar guided logit logits logprob logprobs lora mirostat
    penalty reasoning regex return sampling schema speculative stop stopping temperature thinking
    tokens top truncate""",
    (),
)
_SAMPLING_PARAMS = frozenset(field.name for field in fields(SamplingParams))


class Leftovers:
    """Of one request. Whatever looks like an option is refused, and the rest is `ignored`.

    `understood` are the keys that some route reads, in some place.
    """

    def __init__(self, understood: frozenset[str], *, strict: bool) -> None:
        self._understood, self._strict = understood | _SAMPLING_PARAMS, strict
        self.ignored: set[str] = set()

    def judge(self, given: Mapping[str, Any], place: str = "") -> None:
        for key, value in given.items():
            if value is None or value in _EMPTY or key in _LABELS:
                continue
            if key not in _INERT:
                self._judge_unknown(key[:_MAX_KEY_LENGTH], value, place)
            elif not is_inert(key, value):
                raise ValueError(f"{place}{key} = {json.dumps(value)[:100]} is not supported")

    def _judge_unknown(self, key: str, value: Any, place: str) -> None:
        name = place + key
        if key in self._understood:
            raise ValueError(f"{name} is not supported in this place, or on this route")
        if meant := _misspelling_of(key, self._understood):
            raise ValueError(f"{name} is not supported; did you mean {meant}?")
        if value and (self._strict or _OPTION_WORDS.keys() & re.split(r"[\W_]", key.lower())):
            raise ValueError(f"{name} is not supported")
        self.ignored.add(name)
        if len(self.ignored) > _MAX_IGNORED_KEYS:
            raise ValueError(f"the request has more than {_MAX_IGNORED_KEYS} unknown keys")


def is_inert(key: str, value: Any) -> bool:
    """A batch may give a list, with a value for each prompt."""
    inert = (None, *_INERT.get(key, ()))
    return value in inert or (isinstance(value, list) and all(item in inert for item in value))


@functools.lru_cache(1024)
def _misspelling_of(key: str, understood: frozenset[str]) -> str | None:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    close = difflib.get_close_matches(snake_case, understood, n=1, cutoff=0.86)
    if len(key) > 4:  # difflib counts swapped letters as two errors
        close += [known for known in understood if sorted(known) == sorted(snake_case)]
    return close[0] if close else None
