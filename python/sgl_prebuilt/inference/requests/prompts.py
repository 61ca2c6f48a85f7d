"""Converts a request, from `Engine.generate` or from HTTP, to a list of prompts."""

import functools
import logging
import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sgl_prebuilt.inference.requests.images import inline_images
from sgl_prebuilt.inference.requests.logprobs import parse_logprob_options
from sgl_prebuilt.inference.requests.numbers import is_number
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams


class Prompt(NamedTuple):
    content: str | list[int]
    params: SamplingParams
    images: list[bytes]
    #: The data-parallel rank of the worker that must run it, if the request names one.
    rank: int | None


class Prompts(NamedTuple):
    items: list[Prompt]
    #: Whether the caller gave a list.
    batched: bool

    @property
    def has_many_results(self) -> bool:
        return self.batched or self.items[0].params.n > 1


def normalise(
    prompt: Any,
    input_ids: Any,
    sampling_params: Any,
    *,
    image_data: Any = None,
    routed_dp_rank: Any = None,
    data_parallel_rank: Any = None,
    dp_size: int = 1,
    return_logprob: Any = None,
    logprob_start_len: Any = None,
    top_logprobs_num: Any = None,
    return_text_in_logprobs: Any = None,
) -> Prompts:
    """Checks the arguments of `Engine.generate`, and pairs each prompt with its settings."""
    rank = _rank(routed_dp_rank, data_parallel_rank, dp_size)
    contents, batched = _contents(prompt, input_ids)
    count = len(contents)
    if sampling_params is None or isinstance(sampling_params, Mapping):
        params = [SamplingParams.parse(sampling_params)] * count
    elif isinstance(sampling_params, list | tuple) and len(sampling_params) == count:
        params = [SamplingParams.parse(item) for item in sampling_params]
    else:
        raise ValueError(f"sampling_params must be a dict, or a list of {count} of them")
    logprobs = parse_logprob_options(
        count,
        return_logprob=return_logprob,
        logprob_start_len=logprob_start_len,
        top_logprobs_num=top_logprobs_num,
        return_text_in_logprobs=return_text_in_logprobs,
    )
    params = [replace(p, logprobs=o) if o else p for p, o in zip(params, logprobs, strict=True)]

    if not batched or not isinstance(image_data, list | tuple) or not image_data:
        images = [inline_images(image_data)] * count
    elif len(image_data) == count:
        images = [inline_images(item) for item in image_data]
    else:
        raise ValueError(f"image_data must have an entry for each of the {count} prompts")
    items = [Prompt(*fields, rank) for fields in zip(contents, params, images, strict=True)]
    return Prompts(items, batched)


def each_sample(params: SamplingParams) -> list[SamplingParams]:
    """The settings of a prompt's `n` samples. A seed goes up by one from each to the next."""
    if params.sampling_seed is None or params.n == 1:
        return [params] * params.n
    return [replace(params, sampling_seed=params.sampling_seed + i) for i in range(params.n)]


def check_rank(name: str, rank: Any, dp_size: int) -> int:
    if not is_number(rank, int):
        raise ValueError(f"{name} must be a whole number, got {reprlib.repr(rank)}")
    if not 0 <= int(rank) < dp_size:
        raise ValueError(f"{name} must be from 0 to {dp_size - 1}, got {rank}")
    return int(rank)


def _rank(routed: Any, alias: Any, dp_size: int) -> int | None:
    if alias is not None:
        _warn_of_alias()
    if routed is not None:
        return check_rank("routed_dp_rank", routed, dp_size)
    return None if alias is None else check_rank("data_parallel_rank", alias, dp_size)


@functools.cache
def _warn_of_alias() -> None:
    logging.getLogger("sgl_prebuilt").warning(
        "data_parallel_rank is deprecated: use routed_dp_rank"
    )


def _contents(prompt: Any, input_ids: Any) -> tuple[Sequence[str | list[int]], bool]:
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either prompt or input_ids, and not both")
    if prompt is not None:
        texts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(item, str) for item in texts):
            raise TypeError("prompt must be a string or a list of them; token ids go in input_ids")
        return texts, not isinstance(prompt, str)
    ids = _plain(input_ids)
    batched = isinstance(ids, Sequence) and len(ids) > 0 and isinstance(_plain(ids[0]), Sequence)
    return [_token_ids(item) for item in (ids if batched else [ids])], batched


def _plain(value: Any) -> Any:
    """Turns a tensor or a numpy array into a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def _token_ids(ids: Any) -> list[int]:
    try:
        return list(map(operator.index, _plain(ids)))
    except TypeError:
        raise TypeError("input_ids must be a list of integers, or a list of such lists") from None
