"""Decides what each step runs. It deals only in pages and tokens, not in tensors."""

from collections import deque
from typing import NamedTuple

from sgl_prebuilt.inference.requests.request import Request
from sgl_prebuilt.inference.scheduling.kv_cache import PagePool


class Step(NamedTuple):
    requests: list[Request]
    #: For each request, the positions at which the tokens to run start and end.
    spans: list[tuple[int, int]]
    prefill: bool = False
    #: Its input tokens come from the previous step, on the device; the host has not seen them yet.
    chained: bool = False


class Scheduler:
    """First come, first served. Prefill goes before decode, in chunks of a bounded size.

    When pages run out, the newest request is preempted: it frees its pages, and is prefilled again
    later. Every request fits in the pool by itself, so the oldest always makes progress.
    """

    def __init__(self, pool: PagePool, max_running: int, chunk_tokens: int) -> None:
        self._pool = pool
        self._max_running = max_running
        self._chunk_tokens = chunk_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._partly_prefilled: Request | None = None
        self._may_admit = False

    def add(self, request: Request, *, first: bool = False) -> None:
        self._waiting.insert(0 if first else len(self._waiting), request)
        self._may_admit = True

    def next_step(self) -> Step | None:
        self.retire()
        if prefill := self._prefill_step():
            return prefill
        self._may_admit = False
        index = 0
        while index < len(self._running):
            if self._make_room(self._running[index]):
                index += 1
            else:
                self._preempt_newest()
        return self._decode_step(chained=False) if self._running else None

    def step_after(self, step: Step) -> Step | None:
        """The next step, if that can be known before `step` has its results."""
        if step.prefill or self._may_admit:
            self.retire()
            return self._prefill_step()
        if step.requests != self._running:
            return None
        if any(request.finish_reason or request.remaining <= 1 for request in step.requests):
            return None
        return self._decode_step(chained=True) if all(map(self._make_room, step.requests)) else None

    def retire(self) -> None:
        """Frees the pages of finished requests."""
        for request in self._running:
            if request.finish_reason:
                self._release(request)
        self._running = [request for request in self._running if not request.finish_reason]
        if self._waiting and self._waiting[0].finish_reason:
            self._waiting = deque(r for r in self._waiting if not r.finish_reason)

    def discard_pages(self, request: Request) -> None:
        """Frees a running request's pages without caching them, and requeues it if unfinished."""
        self._running.remove(request)
        request.scheduled = 0
        self._release(request)
        self.add(request, first=True)

    def _prefill_step(self) -> Step | None:
        # Only the newest request can be partly prefilled. So by the time a request is admitted,
        # any page that it shares is filled, or is being filled by the same step.
        step, budget = Step([], [], prefill=True), self._chunk_tokens
        unfinished = [r for r in self._running[-1:] if r is self._partly_prefilled]
        while budget and (request := unfinished.pop() if unfinished else self._admit()):
            start = request.scheduled
            request.scheduled = min(len(request.tokens), start + budget)
            budget -= request.scheduled - start
            self._partly_prefilled = request if request.scheduled < len(request.tokens) else None
            step.requests.append(request)
            step.spans.append((start, request.scheduled))
        return step if step.requests else None

    def _decode_step(self, *, chained: bool) -> Step:
        for request in self._running:
            request.scheduled += 1
        spans = [(request.scheduled - 1, request.scheduled) for request in self._running]
        return Step(list(self._running), spans, chained=chained)

    def _admit(self) -> Request | None:
        while self._waiting and self._waiting[0].finish_reason:
            self._waiting.popleft()
        if not self._waiting or len(self._running) == self._max_running:
            return None
        # A spare page for each running request, or a newcomer would be preempted at once.
        taken = self._pool.take_for(self._waiting[0].cache_keys(), spare=len(self._running))
        if taken is None:
            return None
        request = self._waiting.popleft()
        request.pages, request.shared_tokens = taken
        request.scheduled = min(request.shared_tokens, request.first_needed)
        if request.cached_tokens is None:
            request.cached_tokens = request.scheduled
        self._running.append(request)
        return request

    def _make_room(self, request: Request) -> bool:
        """Ensures a KV slot for the request's next token. False if no page is free."""
        if request.scheduled == len(request.pages) * self._pool.page_size:
            if not self._pool.free:
                return False
            request.pages.append(self._pool.take())
        return True

    def _preempt_newest(self) -> None:
        request = self._running.pop()
        self._release(request)
        self._waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self._pool.release(request.pages, request.cache_keys()[: request.scheduled])
        request.pages = []
