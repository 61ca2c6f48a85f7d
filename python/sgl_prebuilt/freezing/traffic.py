"""The requests that make an OpenAI-style server compile what production will need."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
_SAMPLED = {"temperature": 0.8}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
#: OpenAI's options, then those that vLLM and SGLang have added. A server may refuse any of them.
FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": _SAMPLED,
    "top_p": {**_SAMPLED, "top_p": 0.9},
    "seed": {**_SAMPLED, "seed": 7},
    "presence_penalty": {"presence_penalty": 0.5},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "logit_bias": {"logit_bias": {"11": 5, "12": -100}},
    **{f"logprobs={count}": {"logprobs": count} for count in (0, 1, 2, 3, 5, 10, 20)},
    "echo": {"echo": True, "logprobs": 1},
    "n": {**_SAMPLED, "n": 3},
    "stop": {"stop": ["\n\n"]},
    "stream": {"stream": True},
    "json_object": {"response_format": {"type": "json_object"}},
    "json_schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}
    },
    "top_k": {**_SAMPLED, "top_k": 40},
    "top_k with top_p": {**_SAMPLED, "top_k": 40, "top_p": 0.9},
    "seed with top_k": {**_SAMPLED, "seed": 7, "top_k": 40},
    "seed with top_p": {**_SAMPLED, "seed": 7, "top_p": 0.9},
    "seed with top_k and top_p": {**_SAMPLED, "seed": 7, "top_k": 40, "top_p": 0.9},
    "min_p": {**_SAMPLED, "min_p": 0.05},
    "repetition_penalty": {"repetition_penalty": 1.2},
    "min_tokens": {"min_tokens": 2},
    "stop_token_ids": {"stop_token_ids": [13], "min_tokens": 1},
    "ignore_eos": {"ignore_eos": True},
    **{f"prompt_logprobs={count}": {"prompt_logprobs": count} for count in (0, 1, 5, 20)},
    "logprob_token_ids": {"logprob_token_ids": [11, 12], "logprobs": 2},
    "allowed_token_ids": {"allowed_token_ids": list(range(10, 60))},
    "bad_words": {"bad_words": ["the", "of the"]},
    "regex": {"regex": "[a-z ]+", "structured_outputs": {"regex": "[a-z ]+"}},
}
#: A request has at most one of the features that set any of these.
_EXCLUSIVE = {"response_format", "regex", "allowed_token_ids"}
#: Triton tells 1 and multiples of 16 from other sizes, and engines choose kernels by powers of two.
_CROWDS = (2, 3, 5, 8, 16, 17, 32, 33, 64, 100, 128, 256)
_NEW_TOKENS = 12
LONGEST_PROMPT = 32768
#: Any vocabulary has these tokens.
_TOKENS = range(10, 200)
_WORDS = "a and for in is it of on that the to was".split()  # noqa: SIM905


class Request(NamedTuple):
    path: str
    body: dict[str, Any]
    #: What to call it if it fails.
    label: str


#: Requests that are sent at once, so that the server runs them in one batch.
Wave = Sequence[Request]


class Traffic:
    """Another seed gives the same features, at other sizes and in other company."""

    def __init__(self, seed: int, context_length: int) -> None:
        self._draw, self._is_first = random.Random(seed), seed == 0
        self._longest = max(1, min(context_length - 2 * _NEW_TOKENS, LONGEST_PROMPT))
        #: What the server has been found to take.
        self.path, self.takes_tokens = COMPLETIONS, True
        self.features: list[str] = []

    def request(self, features: Sequence[str], length: int, prefix: Sequence[int] = ()) -> Request:
        tokens = [*prefix, *self._tokens(length - len(prefix))]
        text = " ".join(_WORDS[token % len(_WORDS)] for token in tokens)
        label = f"{', '.join(features) or 'a plain request'} with {length} tokens"
        if self.path == EMBEDDINGS:
            return Request(self.path, {"input": tokens if self.takes_tokens else text}, label)
        body: dict[str, Any] = {"max_tokens": _NEW_TOKENS}
        for name in features:
            if _EXCLUSIVE.isdisjoint(body) or _EXCLUSIVE.isdisjoint(FEATURES[name]):
                body |= FEATURES[name]
        if self.path == COMPLETIONS:
            return Request(
                self.path, body | {"prompt": tokens if self.takes_tokens else text}, label
            )
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return Request(self.path, body | {"messages": [{"role": "user", "content": text}]}, label)

    def each_feature(self) -> Iterator[tuple[str, Request]]:
        """Alone, since a batch of one gets kernels of its own."""
        names = [] if self.path == EMBEDDINGS else list(FEATURES)
        for name in names if self._is_first else self._draw.sample(names, len(names)):
            yield name, self.request([name], self._length(64))

    def waves(self) -> list[Wave]:
        """With the features that the server takes."""
        crowds = [(name, size) for name in self.features for size in (self._draw.randint(2, 7), 16)]
        waves = [[self.request([name], self._length(64)) for _ in range(n)] for name, n in crowds]
        # For a prompt's log-probabilities, an engine gives its sampler logits from another path.
        echoing = [(name, size) for name in self.features for size in (1, 3)]
        waves += [
            [self.request([name, "echo"], self._length(64)) for _ in range(size)]
            for name, size in echoing * ("echo" in self.features)
        ]
        waves += [[self.request(self._some(), length)] for length in self._lengths()]
        for size in _CROWDS:
            size = size if self._is_first else self._draw.randint(size // 2 + 1, size)
            longest = max(64, 16384 // size)
            waves.append([self.request(self._some(), self._length(longest)) for _ in range(size)])
            waves.append([self.request(self._plainly(), self._length(64)) for _ in range(size)])
        prefix = self._tokens(min(self._longest // 2, 300))
        for size in (1, 1, 1, 3, 16):  # the later ones find their start in the server's cache
            lengths = (
                len(prefix) + self._length(min(self._longest // 2, 512)) for _ in range(size)
            )
            waves.append([self.request(self._some(), length, prefix) for length in lengths])
        return list(waves)

    def _lengths(self) -> list[int]:
        powers = (2**n for n in range(self._longest.bit_length()))
        around = {n for power in powers for n in (power, self._draw.randint(power, 2 * power))}
        return sorted({min(length, self._longest) for length in around})

    def _length(self, most: int) -> int:
        """Uniform in its logarithm."""
        return round(math.pow(max(1, min(most, self._longest)), self._draw.random()))

    def _some(self) -> list[str]:
        return self._draw.sample(self.features, min(len(self.features), self._draw.randint(0, 4)))

    def _plainly(self) -> list[str]:
        """So that the whole crowd is still decoding when its last request arrives."""
        return [name for name in ("greedy", "ignore_eos") if name in self.features]

    def _tokens(self, count: int) -> list[int]:
        return self._draw.choices(_TOKENS, k=count)
