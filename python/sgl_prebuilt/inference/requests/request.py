"""One prompt on its way through the engine, and when it is done."""

import secrets
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sgl_prebuilt.inference.requests.output_text import OutputText
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams


class ImageFeatures(NamedTuple):
    """The embeddings that take the place of a prompt's image tokens."""

    rows: Tensor
    positions: list[int]
    #: Of the images' bytes.
    digest: int


class Request:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_new_tokens: int,
        eos_ids: frozenset[int],
        new_text: Callable[[], OutputText] | None,
        images: ImageFeatures | None = None,
    ) -> None:
        self.params, self.images = params, images
        self.seed = secrets.randbits(63) if params.sampling_seed is None else params.sampling_seed
        #: The prompt, then the output so far.
        self.tokens = list(prompt)
        self.pages: list[int] = []
        #: The leading tokens whose pages another request has filled.
        self.shared_tokens = 0
        #: The leading tokens that are in the cache, or will be once the launched steps have run.
        self.scheduled = 0
        #: The prompt tokens that the prefix cache spared it, once it has been admitted.
        self.cached_tokens: int | None = None
        self.finish_reason: dict[str, Any] | None = None
        #: Why it has no result, if it finished by failing.
        self.error: str | None = None

        self._id = uuid.uuid4().hex
        self._prompt_length = len(prompt)
        self._max_new_tokens = max_new_tokens
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._new_text = new_text
        self._text = new_text() if new_text else None
        #: In place of its first token in the prefix cache, once it must share no pages.
        self._private_key: int | None = None
        self._started = self._last_token = time.perf_counter()
        if max_new_tokens == 0:
            self._finish({"type": "length", "length": 0})

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def remaining(self) -> int:
        return self._max_new_tokens - self.generated

    @property
    def text(self) -> str:
        return self._text.settled if self._text else ""

    def cache_keys(self) -> list[int]:
        """Its tokens, but image tokens say which images they stand for."""
        if self.images is None and self._private_key is None:
            return self.tokens
        keys = list(self.tokens)
        if self.images:
            for position in self.images.positions:
                keys[position] = ~self.images.digest
        if self._private_key is not None:
            keys[0] = self._private_key
        return keys

    @property
    def shares_pages(self) -> bool:
        return self._private_key is None and self.shared_tokens > 0

    def stop_sharing_pages(self) -> None:
        self._private_key = -1 - secrets.randbits(128)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._last_token = time.perf_counter()
        self._process_token(token, self.generated)

    def restart(self) -> None:
        """Works out all else from its tokens again, whatever an exception has left half done."""
        self.pages, self.shared_tokens, self.scheduled = [], 0, 0
        self._text = self._new_text() if self._new_text else None
        for count, token in enumerate(self.tokens[self._prompt_length :], 1):
            self._process_token(token, count)

    def fail(self, error: str) -> None:
        self.error = error
        self._finish({"type": "abort", "message": error})

    def abort(self) -> None:
        """Leaves its text alone, so any thread may call this in the middle of a step."""
        self.finish_reason = self.finish_reason or {"type": "abort"}

    def result(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "output_ids": self.tokens[self._prompt_length :],
            "meta_info": {
                "id": self._id,
                "finish_reason": self.finish_reason,
                "prompt_tokens": self._prompt_length,
                "completion_tokens": self.generated,
                "cached_tokens": self.cached_tokens or 0,
                "dp_rank": 0,
                "e2e_latency": self._last_token - self._started,
            },
        }

    def _process_token(self, token: int, count: int) -> None:
        """`token` is the last of `count` new ones."""
        stops = token in self._eos_ids or token in self.params.stop_token_ids
        if self._text and (not stops or self.params.no_stop_trim):
            self._text.push(token)
        if stops:
            self._finish({"type": "stop", "matched": token})
        elif self._text and self._text.matched_stop:
            self._finish({"type": "stop", "matched": self._text.matched_stop})
        elif count == self._max_new_tokens:
            self._finish({"type": "length", "length": count})

    def _finish(self, reason: dict[str, Any]) -> None:
        if self._text:
            self._text.finish()
        self.finish_reason = reason  # last, since other threads take it to mean that all is there
