"""The loop that runs requests on a model. `Engine` and the server's workers both drive it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_prebuilt.inference.checkpoint.config import read_config, read_generation_settings
from sgl_prebuilt.inference.checkpoint.files import locate
from sgl_prebuilt.inference.checkpoint.generation_config import check_generation_settings
from sgl_prebuilt.inference.execution.loading import Loader
from sgl_prebuilt.inference.execution.placement import (
    choose_device,
    choose_dtype,
    choose_kv_cache_dtype,
    choose_quantization,
)
from sgl_prebuilt.inference.execution.prefill_policy import resolve_prefill
from sgl_prebuilt.inference.execution.runner import Runner, StepResults
from sgl_prebuilt.inference.memory import allocating
from sgl_prebuilt.inference.model.attention import PREFILL_BACKENDS, check_backend
from sgl_prebuilt.inference.model.decoder import Model
from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.inference.requests.request import Request
from sgl_prebuilt.inference.scheduling.kv_cache import PagePool
from sgl_prebuilt.inference.scheduling.scheduler import Scheduler, Step

_log = logging.getLogger("sgl_prebuilt")

#: A step that has been launched, and a function that waits for its results.
_Launched = tuple[Step, Callable[[], StepResults]]


@dataclass(frozen=True, kw_only=True)
class CoreOptions:
    """The arguments of `Engine`, which has their defaults."""

    model_path: str | Path
    dtype: str | torch.dtype
    device: str | torch.device
    context_length: int | None
    max_total_tokens: int | None
    max_running_requests: int
    page_size: int
    chunked_prefill_size: int
    attention_backend: str
    disable_cuda_graph: bool
    load_format: str
    prefill_graph: str | bool | None
    quantization: str | None
    kv_cache_dtype: str | torch.dtype

    def __post_init__(self) -> None:
        optional = ("context_length", "max_total_tokens")
        for name in (*optional, "max_running_requests", "page_size", "chunked_prefill_size"):
            value = getattr(self, name)
            if not (value is None and name in optional) and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if self.load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be auto or dummy, got {self.load_format!r}")
        if self.quantization not in (None, "fp8"):
            raise ValueError(
                f"quantization must be fp8 or None, got {self.quantization!r}; "
                "a checkpoint that is quantised already loads without this option"
            )


class Core:
    """Runs requests: `intake` makes one, `add` queues it, and each `step` generates tokens.

    Only one thread at a time may use a core, but any thread may call `abort`.

    An exception such as Ctrl-C can arrive at any line, and leave the scheduler or the page pool
    half updated. So every change sets `_dirty` until it is complete, and `repair` rebuilds all the
    state from the unfinished requests' tokens.
    """

    def __init__(self, options: CoreOptions, engine_count: int = 1) -> None:
        """The device's memory is divided equally among `engine_count` engines."""
        self.device = choose_device(options.device)
        has_weights = options.load_format == "auto"
        folder = locate(options.model_path, weights=has_weights)
        config = read_config(folder)
        check_generation_settings(read_generation_settings(folder))
        self.dtype = choose_dtype(options.dtype, config.prefers_fp16, self.device)
        self.kv_cache_dtype = choose_kv_cache_dtype(options.kv_cache_dtype, self.dtype)
        scheme = choose_quantization(options.quantization, config.quantization, self.device)
        self.quantization = scheme.name if scheme else None
        is_fp32_on_gpu = self.device.type == "cuda" and self.dtype is torch.float32
        if self.quantization == "mxfp4" and is_fp32_on_gpu:
            raise ValueError("on a GPU, MXFP4 experts need the dtype bfloat16 or float16")
        self.prefill_policy = resolve_prefill(
            prefill_graph=options.prefill_graph,
            attention_backend=options.attention_backend,
            backends=PREFILL_BACKENDS,
            device_type=self.device.type,
            dtype=self.dtype,
            graphs_enabled=not options.disable_cuda_graph,
            model_allows=Model.supports_piecewise_prefill,
        )
        check_backend(self.prefill_policy.backend, config, self.kv_cache_dtype)
        _log.info("%s", self.prefill_policy)
        self.intake = Intake(folder, config, options.context_length, self.dtype, self.device)
        context_length, page_size = self.intake.context_length, options.page_size

        loader = Loader(config, self.dtype, self.kv_cache_dtype, self.device, engine_count, scheme)
        model = loader.model(folder if has_weights else None, context_length)
        if (tokens := options.max_total_tokens) is None:
            usable = options.max_running_requests * (context_length + page_size)
            tokens = max(min(loader.affordable_tokens(), usable, 2**30), 1)
        self._options, self._pages = options, -(-tokens // page_size)
        self.intake.cache_tokens = self._pages * page_size
        cache = loader.cache(self._pages, page_size)
        what = f"the logits of {options.max_running_requests} requests"
        with allocating(what, "lower max_running_requests or max_total_tokens", self.device):
            self._runner: Runner | None = Runner(
                model,
                cache,
                options.max_running_requests,
                PREFILL_BACKENDS[self.prefill_policy.backend],
                decode_graphs=self.device.type == "cuda" and not options.disable_cuda_graph,
                prefill_graphs=self.prefill_policy.piecewise,
            )
        #: An ordered set, oldest first.
        self._unfinished: dict[Request, None] = {}
        #: The next step, if it was launched before the results of the last one were read.
        self._ahead: _Launched | None = None
        self._rebuild()

    @property
    def pages_in_use(self) -> int:
        return self._pool.pages - self._pool.free

    def flush_cache(self) -> None:
        """Empties the prefix cache, except for the pages that unfinished requests hold."""
        self.retire()
        self._pool.forget_idle()

    def add(self, request: Request) -> None:
        self.require_running()
        if not request.finish_reason:
            self._begin_change()
            self._unfinished[request] = None
            self._scheduler.add(request)
            self._dirty = False

    def abort(self, request: Request) -> None:
        """Any thread may call this, even in the middle of a step."""
        request.abort()
        self._unfinished.pop(request, None)

    def step(self) -> None:
        """Runs one prefill chunk, or one decode step for all the running requests."""
        runner = self.require_running()
        self._begin_change()
        with allocating("a step", "lower max_total_tokens or chunked_prefill_size", self.device):
            if launched := self._ahead or _launch(runner, self._scheduler.next_step()):
                # The device starts on the next step while the host deals with this one's tokens.
                # If a request stops at this token, its row in the next step is wasted.
                step, wait = launched
                self._ahead = _launch(runner, self._scheduler.step_after(step))
                self._deliver(step, wait())
        self._dirty = False

    def retire(self) -> None:
        """Frees the pages of finished requests now, instead of at the next step."""
        self._begin_change()
        self._scheduler.retire()
        self._dirty = False

    def repair(self) -> None:
        """Recovers from an interrupted call. Call it before reading an unfinished request."""
        if self._dirty:
            self._rebuild()

    def require_running(self) -> Runner:
        if self._runner is None:
            raise RuntimeError("this engine has been shut down")
        return self._runner

    def shutdown(self) -> None:
        """Frees the weights, the vision tower, the KV cache and the graphs."""
        if self._ahead:  # wait for it, since a graph must not be freed while it runs
            self._ahead[1]()
        if self.device.type == "cuda":  # an interrupted step may be running too
            torch.cuda.current_stream(self.device).synchronize()
        self._runner = None
        self.repair()
        for request in list(self._unfinished):
            request.images = None
        self._unfinished.clear()
        self._rebuild()
        self.intake.drop_tower()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _begin_change(self) -> None:
        self.repair()
        self._dirty = True

    def _rebuild(self) -> None:
        """Requeues the unfinished requests. Drops the prefix cache: a page may be half written."""
        options, self._dirty, self._ahead = self._options, True, None
        self._pool = PagePool(self._pages, options.page_size)
        self._scheduler: Scheduler = Scheduler(
            self._pool, options.max_running_requests, options.chunked_prefill_size
        )
        for request in list(self._unfinished):
            if not request.finish_reason:
                request.restart()
            if request.finish_reason:
                self._unfinished.pop(request, None)
            else:
                self._scheduler.add(request)
        self._dirty = False

    def _deliver(self, step: Step, results: StepResults) -> None:
        if results.scores:
            results.scores.deliver_prompts()
        rows = zip(step.requests, step.spans, results.tokens, results.invalid, strict=True)
        for row, (request, (_, end), token, is_invalid) in enumerate(rows):
            # A prefill chunk that does not end the prompt yields no token.
            if end != len(request.tokens) or request.finish_reason:
                continue
            scores = request.scores
            if is_invalid or (scores and step.prefill and not scores.is_finite):
                self._handle_invalid_logits(request)
            elif scores and results.scores:
                request.append(token, *results.scores.outputs.read(row, 1, scores.options.top))
            else:
                request.append(token)
            if request.finish_reason:
                self._unfinished.pop(request, None)

    def _handle_invalid_logits(self, request: Request) -> None:
        # In a prefill, one token's NaN spreads to the KV of earlier tokens, in pages that other
        # requests may share. So a request with shared pages is retried once with its own.
        if request.scores and not request.scores.is_finite:
            request.scores.prompt.clear()
        if request.shares_pages:
            request.stop_sharing_pages()
        else:
            cause = (
                "float16 has probably overflowed; use the dtype bfloat16 or float32"
                if self.dtype is torch.float16
                else "the checkpoint's weights are probably damaged"
            )
            request.fail(
                f"the model's logits for new token {request.generated + 1} are NaN or infinite: "
                f"{cause}"
            )
        self._scheduler.discard_pages(request)


def _launch(runner: Runner, step: Step | None) -> _Launched | None:
    if step is None:
        return None
    runner.launch(step)
    return step, runner.download(len(step.requests))
