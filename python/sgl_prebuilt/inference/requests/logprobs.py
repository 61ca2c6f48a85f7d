"""Log-probabilities: what a request asks for, what it has got, and SGLang's form of them."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sgl_prebuilt.inference.requests.numbers import is_number

MAX_TOP_LOGPROBS = 128


class LogprobOptions(NamedTuple):
    #: The first prompt token that is listed, or -1 for none. It gets no log-probability itself.
    start: int = -1
    #: How many of the likeliest tokens are listed at each position.
    top: int = 0
    with_text: bool = False

    def first_listed(self, prompt_length: int) -> int:
        return prompt_length if self.start < 0 else self.start


class TokenScore(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass
class Scores:
    options: LogprobOptions
    #: The prompt's tokens that are listed.
    listed: Sequence[int]
    #: For all of those but the first.
    prompt: list[TokenScore] = field(default_factory=list)
    output: list[TokenScore] = field(default_factory=list)

    @classmethod
    def of(cls, options: LogprobOptions | None, prompt: Sequence[int]) -> "Scores | None":
        return options and cls(options, prompt[options.first_listed(len(prompt)) :])

    @property
    def unscored(self) -> range:
        """The positions in the prompt whose logits are still needed."""
        start = self.options.start
        return range(start + len(self.prompt), start + len(self.listed) - 1)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(score.logprob) for score in self.prompt)

    def of_prompt(self) -> list[tuple[int, TokenScore | None]]:
        return list(zip(self.listed, [None, *self.prompt], strict=False))

    def of_output(self, ids: list[int], start: int = 0) -> list[tuple[int, TokenScore | None]]:
        return list(zip(ids[start:], self.output[start:], strict=False))

    def meta_info(self, ids: list[int], spell: Callable[[int], bytes]) -> dict[str, Any]:
        """An entry is (log-probability, token id, text or None)."""

        def entry(logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
            text = spell(token).decode(errors="replace") if self.options.with_text else None
            return logprob, token, text

        info: dict[str, Any] = {}
        for side, scored in (("input", self.of_prompt()), ("output", self.of_output(ids))):
            info[f"{side}_token_logprobs"] = [
                entry(None if score is None else score.logprob, token) for token, score in scored
            ]
            if self.options.top:
                info[f"{side}_top_logprobs"] = [
                    score and list(map(entry, score.top_logprobs, score.top_ids))
                    for _, score in scored
                ]
        return info | {"output_token_logprobs_length": len(info["output_token_logprobs"])}


def parse_logprob_options(count: int, **given: Any) -> list[LogprobOptions | None]:
    """Takes SGLang's four arguments in order. Each is one value, or has one for each prompt."""
    columns = []
    for name, value in given.items():
        if isinstance(value, list | tuple) and len(value) != count:
            raise ValueError(f"{name} must be one value, or a list of {count} of them")
        columns.append(value if isinstance(value, list | tuple) else [value] * count)
    parsed = [_parse(*row) for row in zip(*columns, strict=True)]
    if not any(parsed) and any(n and n > 0 for n in (*columns[1], *columns[2])):
        raise ValueError("logprob_start_len and top_logprobs_num need return_logprob")
    return parsed


def _parse(wanted: Any, start: Any, top: Any, with_text: Any) -> LogprobOptions | None:
    for name, flag in (("return_logprob", wanted), ("return_text_in_logprobs", with_text)):
        if flag not in (None, False, True):
            raise ValueError(f"{name} must be True or False, got {reprlib.repr(flag)}")
    start, top = -1 if start is None else start, 0 if top is None else top
    if not (is_number(start, int) and start >= -1):
        raise ValueError(
            f"logprob_start_len must be a position in the prompt, or -1, got {reprlib.repr(start)}"
        )
    if not (is_number(top, int) and 0 <= top <= MAX_TOP_LOGPROBS):
        raise ValueError(
            f"top_logprobs_num must be from 0 to {MAX_TOP_LOGPROBS}, got {reprlib.repr(top)}"
        )
    return LogprobOptions(int(start), int(top), bool(with_text)) if wanted else None
