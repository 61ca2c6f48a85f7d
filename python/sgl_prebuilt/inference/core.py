"""The loop that runs requests on a model. `Engine` and the server's workers both drive it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_prebuilt.inference.attention import PREFILL_BACKENDS
from sgl_prebuilt.inference.checkpoint import locate
from sgl_prebuilt.inference.config import read_config
from sgl_prebuilt.inference.intake import Intake
from sgl_prebuilt.inference.kv_cache import PagePool, allocate_cache, bytes_per_token
from sgl_prebuilt.inference.model import Model
from sgl_prebuilt.inference.placement import cache_budget, choose_device, choose_dtype
from sgl_prebuilt.inference.prefill_policy import resolve_prefill
from sgl_prebuilt.inference.request import Request
from sgl_prebuilt.inference.runner import Runner
from sgl_prebuilt.inference.scheduler import Scheduler, Step
from sgl_prebuilt.inference.weights import Weights

_log = logging.getLogger("sgl_prebuilt")

#: A step that is running, and a function that waits for its tokens.
_Launched = tuple[Step, Callable[[], list[int]]]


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

    def __post_init__(self) -> None:
        optional = ("context_length", "max_total_tokens")
        for name in (*optional, "max_running_requests", "page_size", "chunked_prefill_size"):
            value = getattr(self, name)
            if not (value is None and name in optional) and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if self.load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be auto or dummy, got {self.load_format!r}")


class Core:
    """Requests go in by `add`, and grow at each `step`. `intake` makes them.

    One thread at a time may use a core, except for `abort`.
    """

    def __init__(self, options: CoreOptions, sharers: int = 1) -> None:
        """`sharers` is how many cores, this one among them, divide the device's memory."""
        self.device = choose_device(options.device)
        has_weights = options.load_format == "auto"
        folder = locate(options.model_path, weights=has_weights)
        config = read_config(folder)
        self.dtype = choose_dtype(options.dtype, config.saved_dtype, self.device)
        self.prefill_policy = resolve_prefill(
            prefill_graph=options.prefill_graph,
            attention_backend=options.attention_backend,
            backends=PREFILL_BACKENDS,
            device_type=self.device.type,
            dtype=self.dtype,
            graphs_enabled=not options.disable_cuda_graph,
            model_allows=Model.supports_piecewise_prefill,
        )
        _log.info("%s", self.prefill_policy)
        self.intake = Intake(folder, config, options.context_length, self.dtype, self.device)
        context_length, page_size = self.intake.context_length, options.page_size

        weights = Weights(self.dtype, self.device)
        model = Model(config, weights, folder if has_weights else None, context_length)
        if (tokens := options.max_total_tokens) is None:
            affordable = cache_budget(self.device, sharers) // bytes_per_token(config, self.dtype)
            usable = options.max_running_requests * (context_length + page_size)
            tokens = max(min(affordable, usable, 2**30), 1)
        self._pool = PagePool(-(-tokens // page_size), page_size)
        self.intake.cache_tokens = self._pool.pages * page_size
        self._runner: Runner | None = Runner(
            model,
            allocate_cache(config, self._pool.pages, page_size, self.dtype, self.device),
            options.max_running_requests,
            PREFILL_BACKENDS[self.prefill_policy.backend],
            decode_graphs=self.device.type == "cuda" and not options.disable_cuda_graph,
            prefill_graphs=self.prefill_policy.piecewise,
        )
        self._scheduler = Scheduler(
            self._pool, options.max_running_requests, options.chunked_prefill_size
        )
        self._ahead: _Launched | None = None

    @property
    def pages_in_use(self) -> int:
        return self._pool.pages - self._pool.free

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request: Request) -> None:
        """Any thread may call this, even in the middle of a step."""
        request.abort()

    def step(self) -> None:
        """Gives the running requests their next token, or runs a chunk of prompts."""
        if self._runner is None:
            raise RuntimeError("this engine has been shut down")
        try:
            launched = self._ahead or _launch(self._runner, self._scheduler.next_step())
            if launched is None:
                return
            # The device starts on the next step while the host deals with this one's tokens.
            # A request that turns out to have stopped has then cost one token more.
            step, wait = launched
            self._ahead = _launch(self._runner, self._scheduler.step_after(step))
            for request, (_, end), token in zip(step.requests, step.spans, wait(), strict=False):
                if end == len(request.tokens) and not request.finish_reason:
                    request.append(token)
        except BaseException:
            self._ahead = None
            self._scheduler.preempt_all()
            raise

    def retire(self) -> None:
        """Takes back the pages of finished requests now, which a later step would also do."""
        self._scheduler.retire()

    def shutdown(self) -> None:
        """Frees the weights and the KV cache."""
        if self._ahead:
            self._ahead[1]()  # its graph must outlive it
        self._runner = self._ahead = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


def _launch(runner: Runner, step: Step | None) -> _Launched | None:
    if step is None:
        return None
    runner.launch(step)
    return step, runner.download()
