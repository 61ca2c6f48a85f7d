"""Serve a model over HTTP, with SGLang's /generate and OpenAI's routes."""

import argparse
import logging

from sgl_prebuilt._shared.extras import require_extra, require_torch
from sgl_prebuilt._shared.settings import setting

_ENGINE_OPTIONS = (
    "context_length",
    "max_total_tokens",
    "max_running_requests",
    "page_size",
    "chunked_prefill_size",
    "attention_backend",
    "prefill_graph",
    "disable_cuda_graph",
    "load_format",
    "quantization",
    "kv_cache_dtype",
)
_DEFAULT = "default: %(default)s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--model-path", required=True, help="a checkpoint's folder, or its hub name")
    add("--served-model-name", help="default: as --model")
    add("--host", default="127.0.0.1", help=_DEFAULT)
    add("--port", type=int, default=30000, help=f"0 picks a free port; {_DEFAULT}")
    add("--api-key", help="default: SGL_PREBUILT_API_KEY, or none")
    add("--dp-size", type=_positive, default=1, help="worker processes, spread over the GPUs")
    add(
        "--feature-transport",
        default="auto",
        choices=("auto", "cuda_ipc", "cuda_vmm", "cpu"),
        help="how image features reach the workers; auto is cuda_ipc where that works",
    )
    add(
        "--refuse-unknown-keys",
        action="store_true",
        help="answer 400 to every unknown request key, instead of ignoring harmless ones",
    )

    add = parser.add_argument_group("each worker's engine").add_argument
    add("--device", default="auto", help="auto, cuda, or cpu or cuda:N for all workers on that one")
    add("--dtype", default="auto", help="auto, bfloat16, float16 or float32")
    add("--quantization", choices=("fp8",), help="quantise the weights as they load")
    add("--kv-cache-dtype", default="auto", help="auto, which is as --dtype, or fp8_e4m3")
    add("--context-length", type=_positive, help="default: the model's, which is also the most")
    add("--max-total-tokens", type=_positive, help="the size of its KV cache, in tokens")
    add("--max-running-requests", type=_positive, default=256, help=_DEFAULT)
    add("--page-size", type=_positive, default=16, help=_DEFAULT)
    add("--chunked-prefill-size", type=_positive, default=8192, help=_DEFAULT)
    add(
        "--attention-backend",
        default="auto",
        choices=("auto", "triton", "sdpa"),
        help="for prefill",
    )
    add(
        "--prefill-graph",
        default="auto",
        choices=("auto", "on", "off"),
        help="whether short prefills run in CUDA graphs",
    )
    add("--disable-cuda-graph", action="store_true", help="run every step eagerly")
    add("--load-format", default="auto", choices=("auto", "dummy"), help="dummy: random weights")

    add = parser.add_argument_group("limits").add_argument
    add("--max-body-mib", type=_positive, default=32, help=_DEFAULT)
    add(
        "--max-batch-size", type=_positive, default=1024, help=f"prompts in one request; {_DEFAULT}"
    )
    add(
        "--max-queued-requests",
        type=_positive,
        default=4096,
        help=f"prompts waiting or running; {_DEFAULT}",
    )
    add(
        "--feature-pool-mib",
        type=_positive,
        default=256,
        help=f"GPU memory for sending image features to workers; {_DEFAULT}",
    )
    add(
        "--drain-timeout",
        type=_positive,
        default=30,
        help=f"seconds for requests to finish after SIGTERM; {_DEFAULT}",
    )
    add(
        "--watchdog-timeout",
        type=_positive,
        default=300,
        help=f"seconds that one step may take before its worker is restarted; {_DEFAULT}",
    )
    add(
        "--startup-timeout",
        type=_positive,
        default=1800,
        help=f"seconds that a worker may take to start; {_DEFAULT}",
    )


def run(args: argparse.Namespace) -> int:
    api_key = setting("SGL_PREBUILT_API_KEY") if args.api_key is None else args.api_key
    if api_key == "":
        raise ValueError("the API key is empty; leave it out to serve without one")
    require_torch("serve")
    require_extra("serve", "httptools", "pydantic", "starlette", "uvicorn", "uvloop")
    import uvloop

    from sgl_prebuilt.serving.front_end import Limits
    from sgl_prebuilt.serving.server import Server, ServerSettings
    from sgl_prebuilt.serving.workers.watchdog import Timeouts

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("sgl_prebuilt").setLevel(logging.INFO)
    settings = ServerSettings(
        model=args.model,
        served_model_name=args.served_model_name or args.model,
        host=args.host,
        port=args.port,
        api_key=api_key,
        dp_size=args.dp_size,
        device=args.device,
        dtype=args.dtype,
        feature_transport=args.feature_transport,
        feature_pool_bytes=args.feature_pool_mib * 2**20,
        drain_timeout=args.drain_timeout,
        timeouts=Timeouts(args.watchdog_timeout, args.startup_timeout),
        refuse_unknown_keys=args.refuse_unknown_keys,
        limits=Limits(args.max_body_mib * 2**20, args.max_batch_size, args.max_queued_requests),
        engine={name: getattr(args, name) for name in _ENGINE_OPTIONS},
    )
    uvloop.run(Server(settings).run())
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
