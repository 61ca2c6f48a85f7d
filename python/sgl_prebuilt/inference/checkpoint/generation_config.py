"""The settings in generation_config.json that change what transformers would generate."""

import logging

from sgl_prebuilt.inference.checkpoint.json_fields import JsonFields

_log = logging.getLogger("sgl_prebuilt")

#: Constraints on which tokens may be generated. Each does nothing when it is empty or 0.
_RULES = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "token_healing",
    "watermarking_config",
)
#: Sampling defaults that each request sets for itself, with the value at which each does nothing.
_PER_REQUEST = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "max_new_tokens": None,
    "min_p": 0,
    "repetition_penalty": 1,
    "num_return_sequences": 1,
}
#: The same, for kinds of sampling that the engine lacks.
_UNAVAILABLE = {
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "typical_p": 1,
}


def check_generation_settings(settings: JsonFields) -> None:
    """Refuses constraints. Sampling defaults are only logged, since most chat models have some."""
    for key in _RULES:
        if settings.fields.get(key) or (key.endswith("_id") and key in settings.fields):
            settings.refuse(key, "the engine cannot apply it; remove it to generate without it")
    for level, neutral, reason in (
        (logging.INFO, _PER_REQUEST, "each request sets its own"),
        (logging.WARNING, _UNAVAILABLE, "the engine does not support that kind of sampling"),
    ):
        if keys := [k for k, value in neutral.items() if settings.fields.get(k, value) != value]:
            _log.log(level, "%s: not using %s: %s", settings.origin, ", ".join(keys), reason)
