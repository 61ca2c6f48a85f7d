"""Times an engine in a process of its own, which may have its own Python."""

import importlib.metadata
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import sgl_prebuilt as sp
from benchmarks.engine.contenders import ENGINES, PEERS, Generate, Setup, free_port

#: A batch size, and the tokens of each prompt.
Case = tuple[int, int]
#: Tokens a second, and the milliseconds to the first token.
Figures = tuple[int, float]
NEW_TOKENS, REPEATS = 128, 3
_WARM_UPS = 2  # the second captures our graph for a short prefill
#: SGLang runs one more decode step after it has answered, which another engine would wait for.
_HANDOVER_SECONDS = 0.02
_WORKER = "import benchmarks.engine.workers as own; own.serve_calls({})"


def milliseconds(generate: Generate, batch: int, prompt: int, new_tokens: int) -> float:
    """Fresh ids each time, so that no prefix is cached."""
    ids = [random.choices(range(10_000), k=prompt) for _ in range(batch)]
    start = time.perf_counter()
    counts = generate(ids, new_tokens)
    elapsed = time.perf_counter() - start
    if counts != [new_tokens] * batch:
        raise RuntimeError("a request did not get all its tokens")
    return elapsed * 1e3


def serve_calls(descriptor: int) -> None:
    """Starts an engine, sends its version, and then times each call that it is sent."""
    with Connection(descriptor) as pipe, ExitStack() as stack:
        side, setup = pipe.recv()
        setup.save(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        generate = ENGINES[side](setup, folder, stack)
        milliseconds(generate, 1, 128, 8)
        pipe.send(importlib.metadata.version(side) if side in PEERS else sp.__version__)
        with suppress(EOFError):  # it is closed at the end
            while True:
                pipe.send(milliseconds(generate, *pipe.recv()))


def measure(workers: list["Worker"], case: Case, least_seconds: float = 0) -> list[Figures]:
    """The workers take turns, so that a slow spell of the host falls on all alike."""

    def turn(worker: Worker, new_tokens: int) -> float:
        if len(workers) > 1:
            time.sleep(_HANDOVER_SECONDS)
        return worker.milliseconds(case, new_tokens)

    def medians(new_tokens: int, repeats: int, seconds: float) -> list[float]:
        rounds: list[list[float]] = []
        end = time.monotonic() + seconds
        while len(rounds) < repeats or time.monotonic() < end:
            rounds.append([turn(worker, new_tokens) for worker in workers])
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    medians(4, _WARM_UPS, 0)
    firsts, wholes = (medians(count, REPEATS, least_seconds) for count in (1, NEW_TOKENS))
    return [
        (round(case[0] * (NEW_TOKENS - 1) / (whole - first) * 1e3), round(first, 1))
        for first, whole in zip(firsts, wholes, strict=True)
    ]


class Worker:
    """A process for one engine. It takes no GPU memory before `start`, or after `stop`."""

    def __init__(self, side: str, python: str, stack: ExitStack) -> None:
        self._side, (self._pipe, theirs) = side, Pipe()
        self._tolerated = (EOFError, ConnectionError) if side in PEERS else ()
        with theirs:  # closed here, so that a process that dies ends the wait for it
            command = [python, "-c", _WORKER.format(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        stack.enter_context(self._process)
        stack.callback(self._pipe.close)  # which ends the process

    def start(self, model: str, fields: dict[str, Any], cases: list[Case]) -> None:
        tokens = max(batch * (prompt + NEW_TOKENS + 32) for batch, prompt in cases)
        with suppress(*self._tolerated):
            setup = Setup(fields, model.endswith("-FP8"), tokens, free_port())
            self._pipe.send((self._side, setup))

    def await_version(self) -> dict[str, str]:
        with suppress(*self._tolerated):
            return {self._side: self._pipe.recv()}
        return {}

    def milliseconds(self, case: Case, new_tokens: int) -> float:
        self._pipe.send((*case, new_tokens))
        elapsed: float = self._pipe.recv()
        return elapsed

    def time(self, cases: list[Case]) -> dict[str, list[Figures]]:
        with suppress(*self._tolerated):
            return {self._side: [measure([self], case)[0] for case in cases]}
        return {}

    def stop(self) -> None:
        self._pipe.close()
        self._process.wait()
