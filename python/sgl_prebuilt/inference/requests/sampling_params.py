"""A request's sampling parameters, under SGLang's keys."""

import difflib
import functools
import math
import re
import reprlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from sgl_prebuilt.inference.requests.logprobs import LogprobOptions
from sgl_prebuilt.inference.requests.numbers import is_number

MAX_BIASED_TOKENS, MAX_SAMPLES = 1024, 1024
MAX_STOP_STRINGS, MAX_STOP_CHARACTERS, MAX_STOP_TOKEN_IDS = 1024, 1024, 4096

#: Keys that SGLang has and this engine lacks, with the value at which each does nothing.
_UNSUPPORTED_DEFAULTS: dict[str, object] = {
    "beam_width": 1,
    "custom_params": None,
    "ebnf": None,
    "json_schema": None,
    "min_new_tokens": 0,
    "regex": None,
    "spaces_between_special_tokens": True,
    "stop_regex": [],
    "stream_interval": 1,
    "structural_tag": None,
}


@dataclass(frozen=True)
class SamplingParams:
    #: None means until the context is full.
    max_new_tokens: int | None = 128
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    sampling_seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    #: Pairs of a token and its bias.
    logit_bias: tuple[tuple[int, float], ...] = ()
    #: Not a key: SGLang has these options beside `sampling_params`.
    logprobs: LogprobOptions | None = None

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.frequency_penalty, self.presence_penalty, self.repetition_penalty

    @property
    def penalises(self) -> bool:
        return self.penalties != (0, 0, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker unpickles one copy for each prompt of a batch; they share their lists."""
        lists = "stop", "stop_token_ids", "logit_bias"
        vars(self).update(state, **{key: _shared(state[key]) for key in lists})

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "SamplingParams":
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"sampling_params must be a dict, got {type(given).__name__}")
        values: dict[str, Any] = {}
        for key, value in (given or {}).items():
            if key in _UNSUPPORTED_DEFAULTS:
                if value is not None and value != _UNSUPPORTED_DEFAULTS[key]:
                    got = reprlib.repr(value)
                    raise ValueError(f"sampling_params: {key} = {got} is not supported")
            elif key not in SAMPLING_KEYS:
                close = difflib.get_close_matches(str(key)[:100], SAMPLING_KEYS, n=1)
                raise ValueError(
                    f"sampling_params: unknown key {reprlib.repr(key)}; "
                    f"try {', '.join(close or SAMPLING_KEYS)}"
                )
            elif value is not None:
                values[key] = _parse_value(key, value)
            elif key == "max_new_tokens":
                values[key] = None
        return cls(**values)


SAMPLING_KEYS = tuple(field.name for field in fields(SamplingParams) if field.name != "logprobs")

#: For each numeric key: its type, its lowest and highest value, and the text for an error.
_NUMBERS: dict[str, tuple[type, float, float, str]] = {
    "max_new_tokens": (int, 0, math.inf, "a whole number, 0 or more"),
    "temperature": (float, 0, 1e30, "a number from 0 to 1e30"),
    "top_p": (float, 0, 1, "a number from 0 to 1"),
    "top_k": (int, -1, math.inf, "a whole number, or -1 for no limit"),
    "sampling_seed": (int, -(2**63), 2**64 - 1, "a whole number that fits in 64 bits"),
    "n": (int, 1, MAX_SAMPLES, f"a whole number from 1 to {MAX_SAMPLES}"),
    "min_p": (float, 0, 1, "a number from 0 to 1"),
    "frequency_penalty": (float, -2, 2, "a number from -2 to 2"),
    "presence_penalty": (float, -2, 2, "a number from -2 to 2"),
    "repetition_penalty": (float, 1e-6, 2, "a number above 0, and at most 2"),
}


def _parse_value(key: str, value: Any) -> Any:
    collections = (list, tuple, set, frozenset)
    if key in _NUMBERS:
        type_, low, high, expected = _NUMBERS[key]
        if is_number(value, type_) and low <= value <= high:
            return type_(value)
    elif key == "stop":
        expected = "a non-empty string, or a list of them"
        items = value if isinstance(value, collections) else [value]
        _check_limit("stop", len(items), MAX_STOP_STRINGS, "strings")
        if all(isinstance(item, str) and item for item in items):
            longest = max(map(len, items), default=0)
            _check_limit("a stop string", longest, MAX_STOP_CHARACTERS, "characters")
            return _shared(tuple(items))
    elif key == "stop_token_ids":
        expected = "a list of token ids"
        if isinstance(value, collections):
            _check_limit("stop_token_ids", len(value), MAX_STOP_TOKEN_IDS, "ids")
            if all(is_number(item, int) for item in value):
                return _shared(frozenset(map(int, value)))
    elif key == "logit_bias":
        expected = "a dict from distinct token ids to numbers from -1e30 to 1e30"
        if isinstance(value, Mapping):
            _check_limit("logit_bias", len(value), MAX_BIASED_TOKENS, "tokens")
            biases = {int(token): float(b) for token, b in value.items() if _is_bias(token, b)}
            if len(biases) == len(value):
                return _shared(tuple(sorted(biases.items())))
    else:
        expected = "True or False"
        if isinstance(value, bool):
            return value
    raise ValueError(f"sampling_params: {key} must be {expected}, got {reprlib.repr(value)}")


def _is_bias(token: Any, bias: Any) -> bool:
    """In JSON, a token id that is a key is a string."""
    is_id = (
        re.fullmatch(r"-?[0-9]{1,18}", token) if isinstance(token, str) else is_number(token, int)
    )
    return bool(is_id and is_number(bias, float) and -1e30 <= bias <= 1e30)


def _check_limit(what: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"sampling_params: {what} has {count} {unit}, and the limit is {limit}")


@functools.lru_cache(maxsize=16)
def _shared(items: Hashable) -> Any:
    """Interns `items`, so that the prompts of a batch share one copy in memory."""
    return items
