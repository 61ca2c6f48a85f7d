"""Decode speed through Engine, on random weights: greedy, EOS ignored, fresh random prompts.

A step is (the time for 128 new tokens - the time for 1) / 127.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import sgl_prebuilt as sp
from benchmarks.random_models import SHAPES, random_model
from benchmarks.timing import print_machine

NEW_TOKENS, REPEATS = 128, 5


def request_seconds(engine: sp.Engine, batch: int, prompt: int, new_tokens: int) -> float:
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": new_tokens}
    times = []
    for _ in range(REPEATS + 1):
        ids = torch.randint(1000, (batch, prompt)).tolist()
        start = time.perf_counter()
        results = engine.generate(input_ids=ids, sampling_params=params)
        times.append(time.perf_counter() - start)
        if [len(result["output_ids"]) for result in results] != [new_tokens] * batch:
            raise RuntimeError("a request did not get all its tokens")
    return statistics.median(times[1:])


def measure(shape: str, cases: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        random_model(*SHAPES[shape], torch.bfloat16, "cuda").save_pretrained(folder)
        engine = sp.Engine(Path(folder), "bfloat16")
    with engine:
        for case in cases:
            batch, prompt = map(int, case.split("/"))
            first = request_seconds(engine, batch, prompt, 1)
            step = (request_seconds(engine, batch, prompt, NEW_TOKENS) - first) / (NEW_TOKENS - 1)
            print(
                f"{shape} {case:8}: {step * 1e3:.3f} ms a step, {batch / step:8.0f} tok/s, "
                f"1-token request {first * 1e3:.1f} ms",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["llama-3.2-1b"])
    parser.add_argument(
        "--cases", nargs="+", metavar="BATCH/PROMPT", default=["1/128", "1/2048", "32/128"]
    )
    args = parser.parse_args()
    print_machine()
    for name in args.shapes:
        measure(name, args.cases)
