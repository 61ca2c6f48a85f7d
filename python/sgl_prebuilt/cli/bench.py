"""Measure decode speed, and compare it with the limit that memory bandwidth sets."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.extras import require_torch
from sgl_prebuilt._version import __version__
from sgl_prebuilt.bench.shapes import SHAPES

#: What runs when neither a model nor a shape is named.
_SUITE = {
    "llama-3.2-1b": [(1, 128), (1, 2048), (1, 20_480), (32, 128), (32, 2048)],
    "llama-3.1-8b": [(1, 128), (32, 2048)],
    "qwen3-0.6b": [(1, 128)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a checkpoint's folder, or its name on the hub")
    source.add_argument("--shape", choices=SHAPES, help="random weights of this shape")
    add("--random-weights", action="store_true", help="read only the model's config.json")
    add("--cases", nargs="+", type=_case, metavar="BATCH/PROMPT", help="default: 1/128 for a model")
    add("--new-tokens", type=int, default=128, help="default: %(default)s")
    add("--startup", action="store_true", help="also time from process start to first token")
    add("--attention-backend", default="auto", help="auto, triton or sdpa")
    add(
        "--prefill-graph",
        default="auto",
        choices=("auto", "on", "off"),
        help="whether short prefills run in CUDA graphs",
    )
    add("--dtype", default="bfloat16", help="default: %(default)s")
    add("--quantization", choices=("fp8",), help="quantise the weights as they load")
    add("--kv-cache-dtype", default="auto", help="auto, which is as --dtype, or fp8_e4m3")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help="print JSON; the table goes to stderr")


def run(args: argparse.Namespace) -> int:
    require_torch("inference")
    import torch

    from sgl_prebuilt.bench.measure import copy_bandwidth
    from sgl_prebuilt.inference.execution.placement import choose_device

    if args.new_tokens < 2:
        raise ValueError(f"--new-tokens must be 2 or more, got {args.new_tokens}")
    if args.startup and "quantization_config" in SHAPES.get(args.shape, {}):
        raise ValueError(f"--startup saves bf16 weights, so it cannot go with --shape {args.shape}")
    if args.startup and args.model and args.random_weights:
        raise ValueError("--startup reads the weights, so it cannot go with --random-weights")
    device = choose_device(args.device)
    if device.type == "cpu" and not (args.model or args.shape):
        raise ValueError("the whole suite needs a GPU; on the CPU, name a --model or a --shape")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bandwidth = copy_bandwidth(device)
    table = sys.stderr if args.json else sys.stdout
    print(f"{name}, {bandwidth / 1e12:.2f} TB/s in a copy; torch {torch.__version__}", file=table)
    results = []
    for model in [args.model or args.shape] if args.model or args.shape else _SUITE:
        for result in _measure(args, model, device, bandwidth):
            results.append({"model": model, **result})
            print(_describe(results[-1]), file=table, flush=True)
    if args.json:
        versions = {"version": __version__, "torch": torch.__version__}
        print(
            json.dumps(
                {"device": name, "bandwidth": bandwidth, **versions, "results": results}, indent=1
            )
        )
    return 0


def _measure(
    args: argparse.Namespace, model: str, device: Any, bandwidth: float
) -> Iterator[dict[str, Any]]:
    from sgl_prebuilt.bench import measure as benchmark
    from sgl_prebuilt.inference.checkpoint.config import read_config
    from sgl_prebuilt.inference.checkpoint.files import locate
    from sgl_prebuilt.inference.engine import Engine

    cases = args.cases or (None if args.model else _SUITE.get(model)) or [(1, 128)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = locate(model, weights=not args.random_weights) if args.model else Path(scratch)
        if not args.model:
            benchmark.save_shape(SHAPES[model], folder, device if args.startup else None)
        with Engine(
            folder,
            args.dtype,
            device=device,
            max_total_tokens=max(
                batch * (prompt + args.new_tokens + 32) for batch, prompt in cases
            ),
            max_running_requests=max(batch for batch, _ in cases),
            attention_backend=args.attention_backend,
            prefill_graph=args.prefill_graph,
            quantization=args.quantization,
            kv_cache_dtype=args.kv_cache_dtype,
            load_format="auto" if args.model and not args.random_weights else "dummy",
        ) as engine:
            config = read_config(folder)
            for batch, prompt in cases:
                yield benchmark.measure_case(
                    engine, config, batch, prompt, args.new_tokens, bandwidth
                )
        if args.startup:
            yield benchmark.measure_startup(
                folder, args.dtype, device, args.quantization, args.kv_cache_dtype
            )


def _describe(result: dict[str, Any]) -> str:
    if "floor_s" in result:
        return (
            "{model}: start to first token {first_token_s:.2f} s; "
            "torch alone takes {floor_s:.2f} s to start and load the weights"
        ).format(**result)
    return (
        "{model} {batch:3} / {prompt:<5} {step_ms:7.3f} ms a step {tokens_per_s:7.0f} tok/s "
        "{share_of_floor:4.0%} of the bandwidth limit; time to first token {one_token_ms:.1f} ms"
    ).format(**result)


def _case(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"[1-9]\d{0,3}/[1-9]\d{0,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCH/PROMPT, such as 32/128")
    batch, prompt = text.split("/")
    return int(batch), int(prompt)
