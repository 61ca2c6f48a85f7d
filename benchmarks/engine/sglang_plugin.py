"""SGLang's Engine with the plugin and without it, on an 80 GB Hopper GPU."""

import argparse
import importlib.metadata
import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.engine.contenders import PLUGGED
from benchmarks.engine.versus_engines import MODELS
from benchmarks.engine.workers import Worker, measure

SIDES = {"off": "SGLang", "on": PLUGGED}
CASES = [(1, 128), (32, 128), (128, 128), (1, 8192)]
_DEFAULT_MODELS = [
    *("Llama-3.1-8B", "Llama-3.1-8B-FP8", "Llama-3.1-8B-int4"),
    *("Qwen2.5-7B", "Qwen3-30B-A3B-8-layers", "Llama-3.2-1B"),
]
_EXIT_SECONDS = 2
#: For each time. A short call mostly waits for the host, so it needs many repeats.
_LEAST_SECONDS = 2


def stop_and_weigh(worker: Worker) -> int:
    """The MiB that it frees. torch's allocator keeps all that it has needed since the start."""
    before = torch.cuda.mem_get_info()[0]
    worker.stop()
    time.sleep(_EXIT_SECONDS)  # for its scheduler
    return round((torch.cuda.mem_get_info()[0] - before) / 2**20)


def compare(models: list[str]) -> Iterator[dict[str, Any]]:
    """These models' engines start together, and only one runs at a time."""
    with ExitStack() as stack:
        workers = {
            (model, switch): Worker(side, sys.executable, stack)
            for model in models
            for switch, side in SIDES.items()
        }
        for (model, _), worker in workers.items():
            worker.start(model, MODELS[model][0], CASES)
        for worker in workers.values():
            worker.await_version()
        for model in models:
            pair = {switch: workers[model, switch] for switch in SIDES}
            timed = [measure(list(pair.values()), case, _LEAST_SECONDS) for case in CASES]
            memory = {switch: stop_and_weigh(worker) for switch, worker in pair.items()}
            for (batch, prompt), both in zip(CASES, timed, strict=True):
                rates, firsts = zip(*both, strict=True)
                yield {
                    "model": model,
                    "batch": batch,
                    "prompt": prompt,
                    "tokens_per_s": dict(zip(SIDES, rates, strict=True)),
                    "first_token_ms": dict(zip(SIDES, firsts, strict=True)),
                    "memory_mib": memory,
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=_DEFAULT_MODELS)
    parser.add_argument("--at-once", type=int, default=1, help="models that share the GPU")
    args = parser.parse_args()
    results: list[dict[str, Any]] = []
    report = {
        "device": torch.cuda.get_device_name(),
        "sglang": importlib.metadata.version("sglang"),
        "results": results,
    }
    for first in range(0, len(args.models), args.at_once):
        for row in compare(args.models[first : first + args.at_once]):
            results.append(row)
            print(json.dumps(row), flush=True)
        args.report.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
