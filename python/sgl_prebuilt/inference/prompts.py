"""The ways of passing prompts to `Engine.generate`, brought to one form."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sgl_prebuilt.inference.sampling_params import SamplingParams


class Prompts(NamedTuple):
    items: list[tuple[str | list[int], SamplingParams]]
    #: Whether the caller expects a list of results.
    batched: bool


def normalise(prompt: Any, input_ids: Any, sampling_params: Any) -> Prompts:
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either prompt or input_ids, and not both")
    prompts: list[str | list[int]]
    if prompt is not None:
        batched = not isinstance(prompt, str)
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(item, str) for item in prompts):
            raise TypeError("prompt must be a string or a list of them; token ids go in input_ids")
    else:
        ids = _plain(input_ids)
        batched = (
            isinstance(ids, Sequence) and len(ids) > 0 and isinstance(_plain(ids[0]), Sequence)
        )
        prompts = [_token_ids(item) for item in (ids if batched else [ids])]

    if sampling_params is None or isinstance(sampling_params, Mapping):
        params = [SamplingParams.parse(sampling_params)] * len(prompts)
    elif isinstance(sampling_params, list | tuple) and len(sampling_params) == len(prompts):
        params = [SamplingParams.parse(item) for item in sampling_params]
    else:
        raise ValueError(f"sampling_params must be a dict, or a list of {len(prompts)} of them")
    return Prompts(list(zip(prompts, params, strict=True)), batched)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _token_ids(ids: Any) -> list[int]:
    try:
        return list(map(operator.index, _plain(ids)))
    except TypeError:
        raise TypeError("input_ids must be a list of integers, or a list of such lists") from None
