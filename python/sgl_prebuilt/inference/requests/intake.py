"""Tokenises prompts, encodes their images, and checks them against the model's limits.

This needs no language model, so the server's front end uses it as well as the engine.
"""

import gc
import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.memory import allocating
from sgl_prebuilt.inference.requests.output_text import OutputText
from sgl_prebuilt.inference.requests.prompts import Prompt, Prompts
from sgl_prebuilt.inference.requests.request import ImageFeatures, Request
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.requests.vision import SmolVlmTower
from sgl_prebuilt.inference.text.spelling import name_by_id
from sgl_prebuilt.inference.text.tokenizer import Tokenizer

#: A text with more characters than this for each token of context is refused without tokenising.
_MAX_CHARACTERS_PER_TOKEN = 128


class CheckedPrompt(NamedTuple):
    """A tokenised prompt that, with its new tokens, fits the context and the KV cache."""

    ids: list[int]
    params: SamplingParams
    max_new_tokens: int
    images: ImageFeatures | None


class Intake:
    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        context_length: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._folder, self._config, self._dtype, self.device = folder, config, dtype, device
        self.context_length = context_length or config.context_length
        if self.context_length > config.context_length:
            raise ValueError(
                f"context_length is {context_length}, but the model's own limit is "
                f"{config.context_length}"
            )
        #: The size of the KV cache. The owner sets it once the cache is allocated.
        self.cache_tokens = self.context_length
        self.takes_images = config.image_token is not None
        self._tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        self._eos_ids = config.eos_ids
        if self._tokenizer and (eos := self._tokenizer.eos_id) is not None:
            self._eos_ids |= {eos}

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer is not None and self._tokenizer.has_chat_template

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.special_texts if self._tokenizer else ())

    @cached_property
    def tower(self) -> SmolVlmTower:
        with allocating("the vision tower", "lower max_total_tokens", self.device):
            return SmolVlmTower(self._folder, self._dtype, self.device)

    def drop_tower(self) -> None:
        if vars(self).pop("tower", None):
            gc.collect()  # transformers' models have reference cycles

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        return self._require_tokenizer().render_chat(messages, **variables)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check_text(text)
        return self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens)

    def token_starts(self, text: str) -> list[int]:
        return self._require_tokenizer().token_starts(text)

    def decode(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        if not self._tokenizer:
            return ""
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def spell(self, token: int) -> bytes:
        """The token's own text, which need not be whole characters."""
        spelling = self._tokenizer.spell(token) if self._tokenizer else None
        return name_by_id(token) if spelling is None else spelling

    def check(self, prompts: Prompts) -> list[CheckedPrompt]:
        checked = []
        for index, prompt in enumerate(prompts.items):
            try:
                checked.append(self.check_prompt(prompt))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if prompts.batched else error) from None
        return checked

    def make_request(self, checked: CheckedPrompt) -> Request:
        ids, params, max_new_tokens, images = checked
        new_text = partial(OutputText, self._tokenizer, ids, params) if self._tokenizer else None
        return Request(ids, params, max_new_tokens, self._eos_ids, new_text, images)

    def check_prompt(self, prompt: Prompt) -> CheckedPrompt:
        content, params, files, _ = prompt
        if params.stop:
            self._require_tokenizer()
        if not files:
            ids = self.encode(content) if isinstance(content, str) else content
            return CheckedPrompt(ids, params, self._new_tokens(ids, params), None)
        if not self.takes_images:
            raise ValueError("this model takes no images")
        if not isinstance(content, str):
            raise ValueError("images go with a text prompt, not with input_ids")
        self._check_text(content)
        ids, tiles = self.tower.preprocess(content, files)
        new = self._new_tokens(ids, params)
        positions = [i for i, token in enumerate(ids) if token == self._config.image_token]
        rows = self.tower.encode(tiles)
        if len(rows) != len(positions):
            raise ValueError(
                f"the vision tower gave {len(rows)} features, but the prompt has "
                f"{len(positions)} image tokens"
            )
        digest = hashlib.sha256(b"".join(hashlib.sha256(file).digest() for file in files))
        images = ImageFeatures(rows, positions, int(digest.hexdigest(), 16))
        return CheckedPrompt(ids, params, new, images)

    def _new_tokens(self, ids: list[int], params: SamplingParams) -> int:
        if not ids:
            raise ValueError("the prompt is empty")
        if min(ids) < 0 or max(ids) >= self._config.vocabulary:
            raise ValueError(
                f"token ids must be from 0 to {self._config.vocabulary - 1}, "
                f"got {min(ids) if min(ids) < 0 else max(ids)}"
            )
        self._check_options(params, len(ids))
        limit = min(self.context_length, self.cache_tokens)
        new = max(limit - len(ids), 1) if params.max_new_tokens is None else params.max_new_tokens
        if len(ids) + new > limit:
            by_context = limit == self.context_length
            what = "the context length" if by_context else "the KV cache (max_total_tokens)"
            raise ValueError(
                f"the request is too long: {len(ids)} prompt tokens and {new} new ones "
                f"(max_new_tokens) exceed {what} of {limit}"
            )
        return new

    def _check_options(self, params: SamplingParams, prompt_length: int) -> None:
        vocabulary, logprobs = self._config.vocabulary, params.logprobs
        for token, _ in (*params.logit_bias[:1], *params.logit_bias[-1:]):  # they are sorted
            if not 0 <= token < vocabulary:
                raise ValueError(
                    f"logit_bias has the token {token}, but ids are from 0 to {vocabulary - 1}"
                )
        if logprobs and logprobs.start > prompt_length:
            raise ValueError(
                f"logprob_start_len is {logprobs.start}, but the prompt has {prompt_length} tokens"
            )
        if logprobs and logprobs.top > vocabulary:
            raise ValueError(f"the model has only {vocabulary} tokens to list, not {logprobs.top}")

    def _check_text(self, text: str) -> None:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise ValueError(
                f"the prompt is too long: {len(text)} characters, for a context length of "
                f"{self.context_length} tokens"
            )
        try:
            text.encode()
        except UnicodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: {error}") from None

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CheckpointError(
                f"{self._folder} has no tokenizer.json, so it cannot work with text; "
                "give input_ids, and no stop strings"
            )
        return self._tokenizer
