"""`Engine` beside SGLang's and vLLM's, on an 80 GB Hopper GPU.

Each engine has a process of its own, and they are timed one at a time. The peers pin different
packages, so each may have its own Python, which needs this repository on its path. A peer that
fails with a model is named under "absent" in that model's rows.
"""

import argparse
import importlib.metadata
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import ChainMap
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import sgl_prebuilt as sp
from benchmarks.engine.contenders import ENGINES, OURS, Generate, Setup
from sgl_prebuilt.bench.shapes import SHAPES, shape

_SHORT = [(1, 128), (32, 128), (128, 128)]
#: Eight of its 48 layers, so that both peers fit the GPU.
_QWEN3_30B_A3B = shape(
    *("qwen3_moe", 2048, 6144, 8, (32, 4, 128)),
    vocab_size=151_936,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
_QWEN2_7B = shape("qwen2", 3584, 18_944, 28, (28, 4, 128), vocab_size=152_064)
#: Each one's fields, and its (batch, prompt tokens). With -FP8, each engine quantises the weights.
MODELS = {
    "Llama-3.2-1B": (
        SHAPES["llama-3.2-1b"],
        [*_SHORT, (8, 128), (9, 128), (32, 2048), (1, 16_384)],
    ),
    "Llama-3.1-8B": (SHAPES["llama-3.1-8b"], [*_SHORT, (1, 8192)]),
    "Qwen3-0.6B": (SHAPES["qwen3-0.6b"], _SHORT),
    "Qwen2.5-7B": (_QWEN2_7B, _SHORT),
    "Qwen3-30B-A3B-8-layers": (_QWEN3_30B_A3B, _SHORT),
    "Llama-3.1-8B-FP8": (SHAPES["llama-3.1-8b"], [*_SHORT, (1, 8192)]),
    "Llama-3.1-8B-int4": (SHAPES["llama-3.1-8b-int4"], _SHORT[:2]),
    "gpt-oss-20b": (SHAPES["gpt-oss-20b"], _SHORT[:2]),
    "Gemma-3-12B": (SHAPES["gemma-3-12b"], _SHORT[:2]),
}
#: Tokens a second, and the milliseconds to the first token.
Figures = tuple[int, float]
NEW_TOKENS, REPEATS = 128, 3
_WARM_UPS = 2  # the second captures our graph for a short prefill
_WORKER = "import benchmarks.engine.versus_engines as own; own.serve_cases({})"


def milliseconds(generate: Generate, batch: int, prompt: int, new_tokens: int) -> float:
    """Fresh ids each time, so that no prefix is cached."""
    ids = [random.choices(range(10_000), k=prompt) for _ in range(batch)]
    start = time.perf_counter()
    counts = generate(ids, new_tokens)
    elapsed = time.perf_counter() - start
    if counts != [new_tokens] * batch:
        raise RuntimeError("a request did not get all its tokens")
    return elapsed * 1e3


def serve_cases(descriptor: int) -> None:
    """Starts an engine, sends its version, and then answers a list of cases with their Figures."""
    with Connection(descriptor) as pipe, ExitStack() as stack:
        side, setup = pipe.recv()
        setup.save(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        generate = ENGINES[side](setup, folder, stack)
        milliseconds(generate, 1, 128, 8)
        pipe.send(sp.__version__ if side == OURS else importlib.metadata.version(side))
        pipe.send([measure(generate, *case) for case in pipe.recv()])


def measure(generate: Generate, batch: int, prompt: int) -> Figures:
    for _ in range(_WARM_UPS):
        milliseconds(generate, batch, prompt, 4)
    first, whole = (
        statistics.median(milliseconds(generate, batch, prompt, n) for _ in range(REPEATS))
        for n in (1, NEW_TOKENS)
    )
    return round(batch * (NEW_TOKENS - 1) / (whole - first) * 1e3), round(first, 1)


class Worker:
    """A process for one engine. It takes no GPU memory before `start`, or after `time`."""

    def __init__(self, side: str, python: str, model: str, stack: ExitStack) -> None:
        self._side, self._model, (self._pipe, theirs) = side, model, Pipe()
        self._tolerated = () if side == OURS else (EOFError, ConnectionError)
        with theirs:  # closed here, so that a process that dies ends the wait for it
            command = [python, "-c", _WORKER.format(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        stack.enter_context(self._process)
        stack.callback(self._pipe.close)  # which ends the process

    def start(self) -> None:
        fields, cases = MODELS[self._model]
        tokens = max(batch * (prompt + NEW_TOKENS + 32) for batch, prompt in cases)
        with socket.create_server(("127.0.0.1", 0)) as free, suppress(*self._tolerated):
            setup = Setup(fields, self._model.endswith("-FP8"), tokens, free.getsockname()[1])
            self._pipe.send((self._side, setup))

    def await_version(self) -> dict[str, str]:
        with suppress(*self._tolerated):
            return {self._side: self._pipe.recv()}
        return {}

    def time(self, cases: list[tuple[int, int]]) -> dict[str, list[Figures]]:
        figures = {}
        with suppress(*self._tolerated):
            self._pipe.send(cases)
            figures[self._side] = self._pipe.recv()
        self._process.wait()
        return figures


def side_by_side(figures: dict[str, Figures]) -> dict[str, Any]:
    """The entry "peer" is the best of the peers, in each figure by itself."""
    rates = {side: rate for side, (rate, _) in figures.items()}
    waits = {side: wait for side, (_, wait) in figures.items()}
    if peers := figures.keys() - {OURS}:
        rates["peer"] = max(rates[side] for side in peers)
        waits["peer"] = min(waits[side] for side in peers)
    return {"tokens_per_s": rates, "first_token_ms": waits}


def compare(
    pythons: dict[str, str], models: list[str], results: list[dict[str, Any]]
) -> dict[str, str]:
    """Returns the versions. These models' peers start together, since each compiles for minutes.

    Ours starts in the memory that a model's peers have left.
    """
    with ExitStack() as stack:
        workers = {
            model: {side: Worker(side, python, model, stack) for side, python in pythons.items()}
            for model in models
        }
        ours = {model: sides.pop(OURS) for model, sides in workers.items()}
        peers = [worker for sides in workers.values() for worker in sides.values()]
        for worker in peers:
            worker.start()
        versions = dict(ChainMap(*(worker.await_version() for worker in peers)))
        for model in models:
            cases = sorted(MODELS[model][1], key=lambda case: case[::-1])
            timed = dict(ChainMap(*(worker.time(cases) for worker in workers[model].values())))
            ours[model].start()
            versions |= ours[model].await_version()
            timed |= ours[model].time(cases)
            for place, (batch, prompt) in enumerate(cases):
                row = {"model": model, "batch": batch, "prompt": prompt}
                row |= side_by_side({side: figures[place] for side, figures in timed.items()})
                results.append(row | {"absent": sorted(pythons.keys() - timed.keys())})
                print(json.dumps(results[-1]), flush=True)
    return versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--at-once", type=int, default=1, help="models that share the GPU")
    peers = [side for side in ENGINES if side != OURS]
    for peer in peers:
        parser.add_argument(
            f"--{peer.lower()}",
            dest=peer,
            default=sys.executable,
            help="its Python, or '' for none",
        )
    args = parser.parse_args()
    pythons = {OURS: sys.executable} | {peer: own for peer in peers if (own := getattr(args, peer))}
    results: list[dict[str, Any]] = []
    versions: dict[str, str] = {}
    for first in range(0, len(args.models), args.at_once):
        versions |= compare(pythons, args.models[first : first + args.at_once], results)
        report = {
            "device": torch.cuda.get_device_name(),
            "version": versions.pop(OURS).partition("+")[0],
            "peer": " or ".join(map(" ".join, sorted(versions.items()))),
            "results": results,
        }
        args.report.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
