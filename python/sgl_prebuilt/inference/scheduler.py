"""Decides what each step runs. It knows pages and tokens, and nothing of tensors."""

from collections import deque
from typing import NamedTuple

from sgl_prebuilt.inference.kv_cache import PagePool
from sgl_prebuilt.inference.request import Request

#: A step takes prompts up to this many tokens; a longer one goes alone.
PREFILL_TOKENS = 8192


class Step(NamedTuple):
    requests: list[Request]
    #: All of each request's tokens run, rather than its last alone.
    prefill: bool


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and waits;
    its tokens are kept, and run again as a prompt.

    Every request must fit in the pool by itself, so that the oldest always advances.
    """

    def __init__(self, pool: PagePool, max_running: int) -> None:
        self._pool = pool
        self._max_running = max_running
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def next_step(self) -> Step | None:
        self.retire()
        if admitted := self._admit():
            return Step(admitted, prefill=True)
        self._grow()
        return Step(list(self._running), prefill=False) if self._running else None

    def retire(self) -> None:
        """Takes back the pages of finished requests."""
        for request in self._running:
            if request.finish_reason:
                self._release(request)
        self._running = [request for request in self._running if not request.finish_reason]
        while self._waiting and self._waiting[0].finish_reason:
            self._waiting.popleft()

    def preempt_all(self) -> None:
        """After a step that failed, whose pages may be half written."""
        while self._running:
            self._preempt_newest()

    def _admit(self) -> list[Request]:
        admitted: list[Request] = []
        tokens = 0
        while self._waiting and len(self._running) < self._max_running:
            request = self._waiting[0]
            if not request.finish_reason:
                tokens += len(request.tokens)
                if admitted and tokens > PREFILL_TOKENS:
                    break
                # A spare page for each running request, or a newcomer would be preempted at once.
                taken = self._pool.take_for(request.tokens, spare=len(self._running))
                if taken is None:
                    break
                request.pages, request.shared_tokens = taken
                self._running.append(request)
                admitted.append(request)
            self._waiting.popleft()
        return admitted

    def _grow(self) -> None:
        """Gives each running request room for its last token."""
        index = 0
        while index < len(self._running):
            request = self._running[index]
            if len(request.tokens) <= len(request.pages) * self._pool.page_size:
                index += 1
            elif self._pool.free:
                request.pages.append(self._pool.take())
            else:
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        request = self._running.pop()
        self._release(request)
        self._waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self._pool.release(request.pages)
        request.pages = []
