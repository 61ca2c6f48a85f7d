"""Measures Engine: greedy, EOS ignored, token ids in and out, and fresh ids for every request."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from sgl_prebuilt.inference.checkpoint.config import ModelConfig, read_config
from sgl_prebuilt.inference.checkpoint.files import weight_files
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.engine import Engine
from sgl_prebuilt.inference.execution.loading import layer_bytes
from sgl_prebuilt.inference.model.decoder import Model
from sgl_prebuilt.inference.scheduling.kv_cache import bytes_per_token

_REPEATS = 3
_WARM_UPS = 2  # the second captures the prefill's graph

_TO_FIRST_TOKEN = """
import sys, sgl_prebuilt
folder, dtype, device, quantization, cache = sys.argv[1:]
options = {"quantization": quantization or None, "kv_cache_dtype": cache}
engine = sgl_prebuilt.Engine(folder, dtype, device=device, **options)
engine.generate(input_ids=list(range(128)), sampling_params={"temperature": 0, "max_new_tokens": 1})
print(flush=True)
"""
# What any engine on torch must do: import it, start CUDA, read the weights and start cuBLAS.
_FLOOR = """
import sys, torch, safetensors.torch
weights = [safetensors.torch.load_file(file, device=sys.argv[1]) for file in sys.argv[2:]]
x = torch.ones(128, 128, dtype=torch.bfloat16, device=sys.argv[1])
(x @ x).cpu()
print(flush=True)
"""


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second that a large copy reads and writes."""
    source = torch.ones(2**30 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - start) / 20)
    return 2 * source.nbytes / min(times)


def measure_case(
    engine: Engine, config: ModelConfig, batch: int, prompt: int, new_tokens: int, bandwidth: float
) -> dict[str, Any]:
    """A step is (the time for `new_tokens` - the time for 1) / (`new_tokens` - 1)."""
    first = _request_seconds(engine, config, batch, prompt, 1)
    step = (_request_seconds(engine, config, batch, prompt, new_tokens) - first) / (new_tokens - 1)
    length = prompt + new_tokens / 2
    seen = statistics.fmean(min(length, window or length) for window in config.windows)
    context = batch * seen * bytes_per_token(config, engine.kv_cache_dtype)
    head = config.hidden * config.vocabulary * engine.dtype.itemsize
    scheme = config.quantization or (Fp8Config() if engine.quantization else None)
    layers = layer_bytes(config, engine.dtype, scheme, _layer_weights(config, batch))
    floor = (head + layers + context) / bandwidth
    return {
        "batch": batch,
        "prompt": prompt,
        "step_ms": step * 1e3,
        "tokens_per_s": batch / step,
        "floor_ms": floor * 1e3,
        "share_of_floor": floor / step,
        "one_token_ms": first * 1e3,
    }


def measure_startup(
    folder: Path,
    dtype: str,
    device: torch.device,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
) -> dict[str, float]:
    """Times a new process to its first token, alternating with one that runs only `_FLOOR`."""
    options = dtype, str(device), quantization or "", kv_cache_dtype
    commands = {
        "first_token_s": [_TO_FIRST_TOKEN, str(folder), *options],
        "floor_s": [_FLOOR, str(device), *map(str, weight_files(folder))],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(_REPEATS):
        for name, arguments in commands.items():
            start = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-c", *arguments], stdout=subprocess.PIPE
            ) as child:
                assert child.stdout
                if not child.stdout.readline():
                    raise ValueError(f"the process that measures {name} failed")
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def save_shape(
    fields: dict[str, Any], folder: Path, weights_on: torch.device | None = None
) -> None:
    """Writes config.json; and random bf16 weights, made on that device, if one is given."""
    (folder / "config.json").write_text(json.dumps(fields))
    if weights_on:
        weights = Weights(torch.bfloat16, weights_on)
        Model(read_config(folder), weights, None, 1)
        tensors = {name: m.values.to("cpu", copy=True) for name, m in weights.matrices.items()}
        save_file(tensors, folder / "model.safetensors")


def _request_seconds(
    engine: Engine, config: ModelConfig, batch: int, prompt: int, count: int
) -> float:
    params = {"temperature": 0, "ignore_eos": True, "max_new_tokens": count}
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        ids = torch.randint(config.vocabulary, (batch, prompt)).tolist()
        start = time.perf_counter()
        results = engine.generate(input_ids=ids, sampling_params=params)
        times.append(time.perf_counter() - start)
        if [len(result["output_ids"]) for result in results] != [count] * batch:
            raise RuntimeError("a request did not get all its tokens")
    return statistics.median(times[_WARM_UPS:])


def _layer_weights(config: ModelConfig, batch: int) -> float:
    """How many of the layers' parameters a decode step reads, if experts are chosen evenly."""
    widths = [3.0 * config.intermediate] * config.layers
    if moe := config.moe:
        reached = moe.experts * (1 - (1 - moe.top_k / moe.experts) ** batch)
        for layer in moe.layers:
            widths[layer] = 3 * moe.intermediate * reached + moe.experts
    return config.hidden * sum(widths) + config.layers * config.attention_weights
