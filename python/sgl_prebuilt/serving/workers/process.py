"""A worker process: runs one Core for the front end, and exits when their channel closes."""

import gc
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from sgl_prebuilt.errors import Error
from sgl_prebuilt.inference.core import Core, CoreOptions
from sgl_prebuilt.inference.requests.intake import CheckedPrompt
from sgl_prebuilt.inference.requests.request import ImageFeatures, Request
from sgl_prebuilt.serving.channel import Channel, parent_channel
from sgl_prebuilt.serving.transport.parcels import Receiver, UnmapPool
from sgl_prebuilt.serving.workers import messages

#: Limits the rate of progress reports. It is about twice what an event costs the front end on a
#: slow host, so no backlog builds up there. A few streams get an event for every token; hundreds of
#: streams get several tokens in each event.
_SECONDS_PER_EVENT = 150e-6
_IDLE_SECONDS = 0.2


@dataclass
class _Live:
    request: Request
    reported_tokens: int
    reported_characters: int = 0


class _Worker:
    def __init__(self, channel: Channel, start: messages.Start) -> None:
        self._core = Core(CoreOptions(**start.engine_arguments), start.engine_count)
        self._channel, self._receiver = channel, Receiver(self._core.device)
        self._live: dict[int, _Live] = {}
        self._next_report, self._draining = 0.0, False

    def serve(self) -> None:
        # systemd sends SIGTERM to every process at once, so finish the running requests first.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_draining", True))
        core = self._core
        self._channel.send(messages.Ready(core.intake.cache_tokens, str(core.prefill_policy)))
        while self._live or not self._draining:
            if not self._live and not self._channel.poll(_IDLE_SECONDS):
                continue
            while self._channel.poll():
                self._handle(*self._channel.receive())
            if self._live:
                core.step()
                self._report()

    def _handle(self, message: Any, descriptor: int | None) -> None:
        if isinstance(message, messages.Submit):
            self._submit(message, descriptor)
        elif isinstance(message, messages.Ping):
            self._channel.send(message)
        elif isinstance(message, messages.Flush):
            self._channel.send(messages.Flushed(self._flush_cache()))
        elif isinstance(message, UnmapPool):
            self._receiver.unmap(message)
            self._channel.send(messages.Acknowledge(message.name))
        elif live := self._live.get(message.key):
            self._core.abort(live.request)

    def _submit(self, message: messages.Submit, descriptor: int | None) -> None:
        features = None
        if images := message.images:
            try:
                rows = self._receiver.unpack(images.parcel, descriptor)
            except (Error, torch.OutOfMemoryError) as error:
                self._channel.send(
                    messages.Rejected(message.key, f"the worker cannot receive the images: {error}")
                )
                return
            finally:
                self._channel.send(messages.Acknowledge(images.parcel.name))
            features = ImageFeatures(rows, images.positions, images.digest)
        ids, params, max_new_tokens = message.job
        checked = CheckedPrompt(ids.tolist(), params, max_new_tokens, features)
        request = self._core.intake.make_request(checked)
        self._live[message.key] = _Live(request, len(request.tokens))
        self._core.add(request)

    def _flush_cache(self) -> bool:
        idle = all(live.request.finish_reason for live in self._live.values())
        if idle:
            self._core.flush_cache()
        return idle

    def _report(self) -> None:
        now = time.monotonic()
        due, deltas, live_before = now >= self._next_report, [], len(self._live)
        for key, live in list(self._live.items()):
            request = live.request
            fresh = len(request.tokens) - live.reported_tokens
            if request.finish_reason and request.error:
                self._channel.send(messages.Rejected(key, request.error, 500))
                del self._live[key]
            # A request's first and last tokens are reported at once.
            elif request.finish_reason or (fresh and (due or fresh == request.generated)):
                text = request.text
                news = request.tokens[live.reported_tokens :], text[live.reported_characters :]
                state = request.finish_reason, request.cached_tokens or 0
                deltas.append((key, *news, *state, _new_scores(request, fresh)))
                live.reported_tokens, live.reported_characters = len(request.tokens), len(text)
                if request.finish_reason:
                    del self._live[key]
        if due:
            self._next_report = now + _SECONDS_PER_EVENT * len(deltas)
        if deltas:
            self._send_progress(deltas)
        if len(self._live) < live_before:  # after reporting: this can take milliseconds
            self._core.retire()
            self._send_progress([])

    def _send_progress(self, deltas: list[messages.Delta]) -> None:
        self._channel.send(messages.Progress(deltas, self._core.pages_in_use))


def _new_scores(request: Request, fresh: int) -> messages.NewScores | None:
    if not (scores := request.scores):
        return None
    reported = request.generated - fresh
    return [] if reported else scores.prompt, scores.output[reported:]


def main() -> None:
    channel = parent_channel()
    with suppress(EOFError, ConnectionError):
        start, _ = channel.receive()
        if start.engine_arguments["device"] == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // start.engine_count, 1))
        else:
            torch.cuda.set_device(start.engine_arguments["device"])
        try:
            worker = _Worker(channel, start)
        except (Error, ValueError, OSError, torch.OutOfMemoryError) as error:
            channel.send(messages.CannotStart(str(error)))
            return
        gc.freeze()  # or each full collection scans all of torch, and streams stall
        worker.serve()


if __name__ == "__main__":
    main()
