"""The results of one HTTP request's prompts, as they arrive. Used only on the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from sgl_prebuilt.inference.requests.logprobs import Scores, TokenScore
from sgl_prebuilt.serving.errors import HttpError

#: `changes` yields about this many tokens at a time, so that no write blocks the loop for long.
_TOKENS_AT_ONCE = 2**14


@dataclass(eq=False)
class Output:
    """One prompt's result so far."""

    generation: "Generation"
    index: int
    id: str
    prompt_tokens: int
    scores: Scores | None = None
    rank: int = 0
    ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: dict[str, Any] | None = None
    cached_tokens: int = 0
    latency: float = 0.0

    @property
    def logprob_count(self) -> int:
        if not self.scores:
            return 0
        return (len(self.scores.listed) + len(self.ids)) * (1 + self.scores.options.top)

    def snapshot(self) -> "Output":
        """A copy that does not grow, for another thread."""
        scores = self.scores and replace(self.scores, output=list(self.scores.output))
        return replace(self, ids=list(self.ids), scores=scores)

    def extend(
        self,
        ids: list[int],
        text: str,
        finish: dict[str, Any] | None,
        cached: int,
        scores: tuple[list[TokenScore], list[TokenScore]] | None,
    ) -> None:
        if self.scores and scores:
            self.scores.prompt += scores[0]
            self.scores.output += scores[1]
        self.ids += ids
        self.text += text
        self.finish_reason, self.cached_tokens = finish, cached
        self.latency = time.perf_counter() - self.generation.started
        self.generation.notify(self)


class Generation:
    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self.spell = spell
        self.started = time.perf_counter()
        self.outputs: list[Output] = []
        #: The outputs that `changes` has not yet yielded as finished.
        self.unfinished: set[Output] = set()
        self._changed: dict[Output, None] = {}
        self._failure: HttpError | None = None
        self._wake = asyncio.Event()

    def notify(self, output: Output) -> None:
        self._changed[output] = None
        self._wake.set()

    def fail(self, failure: HttpError) -> None:
        self._failure = self._failure or failure
        self._wake.set()

    async def changes(self) -> AsyncIterator[list[Output]]:
        """Yields the outputs that have grown. For a slow reader, several updates merge into one."""
        unfinished = self.unfinished = set(self.outputs)
        while unfinished:
            await self._wake.wait()
            changed = self._take_changed()
            if not self._changed:
                self._wake.clear()
            unfinished.difference_update(output for output in changed if output.finish_reason)
            if changed:
                yield changed
            if self._failure and unfinished:
                raise self._failure

    async def wait(self) -> None:
        """Returns when every output has finished."""
        async for _ in self.changes():
            pass

    def _take_changed(self) -> list[Output]:
        taken, tokens = [], 0
        for output in self._changed:
            taken.append(output)
            if (tokens := tokens + len(output.ids)) > _TOKENS_AT_ONCE:
                break
        for output in taken:
            del self._changed[output]
        return taken
