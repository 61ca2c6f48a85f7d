"""`Engine` beside SGLang's and vLLM's, on an 80 GB Hopper GPU.

Each engine has a process of its own, and they are timed one at a time. The peers pin different
packages, so each may have its own Python, which needs this repository on its path. A peer that
fails with a model is named under "absent" in that model's rows.
"""

import argparse
import json
import sys
from collections import ChainMap
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.engine.contenders import OURS, PEERS
from benchmarks.engine.workers import Figures, Worker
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
            model: {side: Worker(side, python, stack) for side, python in pythons.items()}
            for model in models
        }
        ours = {model: sides.pop(OURS) for model, sides in workers.items()}
        peers = [worker for sides in workers.values() for worker in sides.values()]
        for model, sides in workers.items():
            for worker in sides.values():
                worker.start(model, *MODELS[model])
        versions = dict(ChainMap(*(worker.await_version() for worker in peers)))
        for model in models:
            cases = sorted(MODELS[model][1], key=lambda case: case[::-1])
            timed: dict[str, list[Figures]] = {}
            for worker in workers[model].values():
                timed |= worker.time(cases)
                worker.stop()
            ours[model].start(model, *MODELS[model])
            versions |= ours[model].await_version()
            timed |= ours[model].time(cases)
            ours[model].stop()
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
    for peer in PEERS:
        parser.add_argument(
            f"--{peer.lower()}",
            dest=peer,
            default=sys.executable,
            help="its Python, or '' for none",
        )
    args = parser.parse_args()
    pythons = {OURS: sys.executable} | {peer: own for peer in PEERS if (own := getattr(args, peer))}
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
