"""Generate text: it streams to stdout, and the rates go to stderr."""

import argparse
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgl_prebuilt import machine
from sgl_prebuilt.errors import DriverError, NumericalError
from sgl_prebuilt.pack.reader import installed_pack

if TYPE_CHECKING:
    from sgl_prebuilt.inference.engine import Engine

_MAX_PROMPT_BYTES = 64 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a checkpoint's folder, or its name on the hub")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="the text to answer, or to go on with")
    prompt.add_argument("--prompt-file", help="a UTF-8 file, or - for standard input")
    chat = parser.add_mutually_exclusive_group()
    chat.add_argument("--system", help="a system message")
    chat.add_argument("--raw", action="store_true", help="do not apply the chat template")
    add("--max-new-tokens", type=int, default=128, help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", help="sample among this many tokens", type=int)
    add("--top-p", help="sample within this probability", type=float)
    add("--seed", help="of the sampling", type=int)
    add("--stop", action="append", metavar="TEXT", help="stop before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the end token")
    add("--dtype", default="auto", help="auto, bfloat16, float16 or float32")
    add("--quantization", choices=("fp8",), help="quantise the weights as they load")
    add("--kv-cache-dtype", default="auto", help="auto, which is as --dtype, or fp8_e4m3")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add(
        "--prefill-graph",
        default="auto",
        choices=("auto", "on", "off"),
        help="whether short prefills run in CUDA graphs",
    )


def run(args: argparse.Namespace) -> int:
    prompt = args.prompt if args.prompt is not None else _read_prompt(args.prompt_file)
    from sgl_prebuilt.inference.engine import Engine
    from sgl_prebuilt.inference.requests.sampling_params import SamplingParams

    keys = ("max_new_tokens", "temperature", "top_k", "top_p", "stop", "ignore_eos")
    params = {**{key: getattr(args, key) for key in keys}, "sampling_seed": args.seed}
    SamplingParams.parse(params)  # a mistake should not wait for the model to load
    if args.temperature == 0 and (args.top_k, args.top_p, args.seed) != (None, None, None):
        print("--top-k, --top-p and --seed do nothing without --temperature.", file=sys.stderr)
    engine = Engine(
        args.model,
        args.dtype,
        device=args.device,
        max_running_requests=1,
        prefill_graph=args.prefill_graph,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
    )
    print(_describe_path(engine, chosen=args.device != "auto"), file=sys.stderr)

    given: dict[str, Any] = {"prompt": prompt}
    if args.system is not None or (engine.has_chat_template and not args.raw):
        messages = [] if args.system is None else [{"role": "system", "content": args.system}]
        messages.append({"role": "user", "content": prompt})
        given = {"input_ids": engine.apply_chat_template(messages, tokenize=True)}

    times, printed = [time.perf_counter()], 0
    try:
        for result in engine.generate(sampling_params=params, stream=True, **given):
            times.append(time.perf_counter())
            print(result["text"][printed:], end="", flush=True)
            printed = len(result["text"])
    except NumericalError:
        print(end="\n" if printed else "", flush=True)
        raise
    print(flush=True)
    print(_describe_rates(result["meta_info"], times), file=sys.stderr)
    return 0


def _read_prompt(name: str) -> str:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(_MAX_PROMPT_BYTES + 1)
        if len(data) > _MAX_PROMPT_BYTES:
            raise ValueError(f"the prompt file {name} is larger than {_MAX_PROMPT_BYTES} bytes")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the prompt file {name}: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(
            f"the prompt file {name} is not UTF-8 ({error}); save it as UTF-8"
        ) from error
    if "\0" in text:  # a sign of UTF-16
        raise ValueError(
            f"the prompt file {name} is not UTF-8 (it has NUL bytes); save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def _describe_path(engine: "Engine", *, chosen: bool) -> str:
    dtype = str(engine.dtype).removeprefix("torch.")
    if engine.quantization:
        dtype += f" with {'FP8' if engine.quantization == 'fp8' else '4-bit'} weights"
    if engine.kv_cache_dtype != engine.dtype:
        dtype += f" {'and' if engine.quantization else 'with'} an FP8 KV cache"
    if engine.device.type == "cuda":
        pack, gpu = installed_pack(), machine.gpus()[engine.device.index]
        target = machine.require_target(pack.manifest, gpu).name
        kernels = f"with the {target} kernels of {pack}"
        return f"Running on {gpu} in {dtype}, {kernels}; {engine.prefill_policy}."
    try:
        unused = bool(machine.gpus())
    except DriverError:
        unused = False
    why = (
        " torch cannot use this machine's GPU: run `sgl-prebuilt doctor`."
        if unused
        else " No GPU was found."
    )
    return f"Running on the CPU reference path in {dtype}.{'' if chosen else why}"


def _describe_rates(meta: dict[str, Any], times: list[float]) -> str:
    parts = [
        f"{meta['prompt_tokens']} prompt tokens in {(times[1] - times[0]) * 1e3:.0f} ms",
        f"{meta['completion_tokens']} new tokens (finish: {meta['finish_reason']['type']})",
    ]
    if len(times) > 4:  # the first two decode steps also warm up and capture their graph
        parts.append(f"decode {(len(times) - 4) / (times[-1] - times[3]):.1f} tok/s")
    return ", ".join(parts)
