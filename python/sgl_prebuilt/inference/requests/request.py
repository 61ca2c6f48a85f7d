"""The state of one prompt in the engine, and the conditions that finish it."""

import secrets
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sgl_prebuilt.inference.requests.logprobs import Scores, TokenScore
from sgl_prebuilt.inference.requests.output_text import OutputText
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.requests.token_counts import TokenCounts


class ImageFeatures(NamedTuple):
    """The embeddings that take the place of a prompt's image tokens."""

    rows: Tensor
    positions: list[int]
    #: A hash of the image files, for the prefix cache.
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
        #: How many leading tokens are in pages that another request has filled.
        self.shared_tokens = 0
        #: How many leading tokens are in the KV cache, or will be once launched steps have run.
        self.scheduled = 0
        #: How many prompt tokens were prefix cache hits. None until it is first admitted.
        self.cached_tokens: int | None = None
        self.finish_reason: dict[str, Any] | None = None
        #: The error message, if it failed.
        self.error: str | None = None
        self.scores = Scores.of(params.logprobs, prompt)
        self.token_counts = self._new_counts()

        self._id = uuid.uuid4().hex
        self._prompt_length = len(prompt)
        self._max_new_tokens = max_new_tokens
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._new_text = new_text
        self._text = new_text() if new_text else None
        #: If set, it replaces the first token in `cache_keys`, so that no cached prefix matches.
        self._private_key: int | None = None
        self._started = self._last_token = time.perf_counter()
        if max_new_tokens == 0 and not (self.scores and self.scores.unscored):
            self._finish({"type": "length", "length": 0})

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def remaining(self) -> int:
        return self._max_new_tokens - self.generated

    @property
    def first_needed(self) -> int:
        """The first position whose logits are needed, so that a cached prefix cannot skip it."""
        unscored = self.scores.unscored if self.scores else ()
        return unscored[0] if unscored else len(self.tokens) - 1

    @property
    def text(self) -> str:
        return self._text.settled if self._text else ""

    def cache_keys(self) -> list[int]:
        """Its tokens as the prefix cache sees them, with image tokens replaced by a hash."""
        if self.images is None and self._private_key is None:
            return self.tokens
        keys = list(self.tokens)
        if self.images:
            for position in self.images.positions:
                keys[position] = -1 - self.images.digest  # negative, so it is no token id
        if self._private_key is not None:
            keys[0] = self._private_key
        return keys

    @property
    def shares_pages(self) -> bool:
        return self._private_key is None and self.shared_tokens > 0

    def stop_sharing_pages(self) -> None:
        self._private_key = -1 - secrets.randbits(128)

    def append(self, token: int, score: TokenScore | None = None) -> None:
        self._last_token = time.perf_counter()
        if self._max_new_tokens == 0:  # it ran only to score its prompt
            return self._finish({"type": "length", "length": 0})
        if self.scores and score:
            self.scores.output[self.generated :] = [score]  # an interrupt may have left one here
        self.tokens.append(token)
        self._process_token(token, self.generated)

    def restart(self) -> None:
        """Rebuilds its state from its tokens, after an exception may have left it half updated."""
        self.pages, self.shared_tokens, self.scheduled = [], 0, 0
        self._text = self._new_text() if self._new_text else None
        self.token_counts = self._new_counts()
        for count, token in enumerate(self.tokens[self._prompt_length :], 1):
            self._process_token(token, count)

    def fail(self, error: str) -> None:
        self.error = error
        self._finish({"type": "abort", "message": error})

    def abort(self) -> None:
        """Sets only `finish_reason`, so any thread may call this in the middle of a step."""
        self.finish_reason = self.finish_reason or {"type": "abort"}

    def result(self, spell: Callable[[int], bytes]) -> dict[str, Any]:
        output = self.tokens[self._prompt_length :]
        return {
            "text": self.text,
            "output_ids": output,
            "meta_info": {
                "id": self._id,
                "finish_reason": self.finish_reason,
                "prompt_tokens": self._prompt_length,
                "completion_tokens": self.generated,
                "cached_tokens": self.cached_tokens or 0,
                "dp_rank": 0,
                "e2e_latency": self._last_token - self._started,
                **(self.scores.meta_info(output, spell) if self.scores else {}),
            },
        }

    def _new_counts(self) -> TokenCounts | None:
        return TokenCounts(self.params) if self.params.penalises or self.params.logit_bias else None

    def _process_token(self, token: int, count: int) -> None:
        """Decodes `token`, the `count`th new one, and finishes the request if it is the last."""
        if self.token_counts:
            self.token_counts.add(token)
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
        self.finish_reason = reason  # set last: other threads read the result once they see it
