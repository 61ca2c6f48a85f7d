"""Text generation, shaped like SGLang's offline engine."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sgl_prebuilt.inference.attention import PREFILL_BACKENDS
from sgl_prebuilt.inference.checkpoint import locate
from sgl_prebuilt.inference.config import read_config
from sgl_prebuilt.inference.intake import Intake
from sgl_prebuilt.inference.kv_cache import PagePool, allocate_cache, bytes_per_token
from sgl_prebuilt.inference.model import Model
from sgl_prebuilt.inference.placement import (
    cache_budget,
    choose_device,
    choose_dtype,
)
from sgl_prebuilt.inference.prefill_policy import resolve_prefill
from sgl_prebuilt.inference.prompts import normalise
from sgl_prebuilt.inference.request import Request
from sgl_prebuilt.inference.runner import Runner
from sgl_prebuilt.inference.scheduler import Scheduler, Step
from sgl_prebuilt.inference.weights import Weights

_log = logging.getLogger("sgl_prebuilt")

#: A step that is running, and a function that waits for its tokens.
_Launched = tuple[Step, Callable[[], list[int]]]


class Engine:
    """A model from a folder or a hub name, on one GPU or the CPU. See docs/inference.md.

    Threads may share an engine; their requests are batched together.
    """

    #: The engines, this one among them, that divide the device's memory.
    _sharers = 1

    def __init__(
        self,
        model_path: str | Path,
        dtype: str | torch.dtype = "auto",
        *,
        device: str | torch.device = "auto",
        context_length: int | None = None,
        max_total_tokens: int | None = None,
        max_running_requests: int = 256,
        page_size: int = 16,
        chunked_prefill_size: int = 8192,
        attention_backend: str = "auto",
        disable_cuda_graph: bool = False,
        load_format: str = "auto",
        prefill_graph: str | bool | None = "auto",
    ) -> None:
        _require_positive(
            context_length=context_length,
            max_total_tokens=max_total_tokens,
            max_running_requests=max_running_requests,
            page_size=page_size,
            chunked_prefill_size=chunked_prefill_size,
        )
        if load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be auto or dummy, got {load_format!r}")
        self.device = choose_device(device)
        self._folder = locate(model_path, weights=load_format == "auto")
        config = read_config(self._folder)
        self.dtype = choose_dtype(dtype, config.saved_dtype, self.device)
        self.prefill_policy = resolve_prefill(
            prefill_graph=prefill_graph,
            attention_backend=attention_backend,
            backends=PREFILL_BACKENDS,
            device_type=self.device.type,
            dtype=self.dtype,
            graphs_enabled=not disable_cuda_graph,
            model_allows=Model.supports_piecewise_prefill,
        )
        _log.info("%s", self.prefill_policy)
        self.attention_backend = self.prefill_policy.backend
        self._intake = Intake(self._folder, config, context_length, self.dtype, self.device)
        self.context_length = self._intake.context_length

        source = self._folder if load_format == "auto" else None
        model = Model(config, Weights(self.dtype, self.device), source, self.context_length)
        if max_total_tokens is None:
            affordable = cache_budget(self.device, self._sharers) // bytes_per_token(
                config, self.dtype
            )
            usable = max_running_requests * (self.context_length + page_size)
            max_total_tokens = max(min(affordable, usable, 2**30), 1)
        self._pool = PagePool(-(-max_total_tokens // page_size), page_size)
        self._intake.cache_tokens = self._pool.pages * page_size
        cache = allocate_cache(config, self._pool.pages, page_size, self.dtype, self.device)
        self._runner: Runner | None = Runner(
            model,
            cache,
            max_running_requests,
            PREFILL_BACKENDS[self.attention_backend],
            decode_graphs=self.device.type == "cuda" and not disable_cuda_graph,
            prefill_graphs=self.prefill_policy.piecewise,
        )
        self._scheduler = Scheduler(self._pool, max_running_requests, chunked_prefill_size)
        self._ahead: _Launched | None = None
        self._lock = threading.Lock()

    @property
    def has_chat_template(self) -> bool:
        return self._intake.has_chat_template

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tokenize: bool = False,
        **variables: Any,
    ) -> Any:
        """The prompt for a conversation: text, or with `tokenize` its ids.

        Other keywords go to the template, such as Qwen3's `enable_thinking`.
        """
        text = self._intake.render_chat(
            messages, add_generation_prompt=add_generation_prompt, **variables
        )
        return self._intake.encode(text, add_special_tokens=False) if tokenize else text

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        image_data: Any = None,
        routed_dp_rank: int | None = None,
        data_parallel_rank: int | None = None,
    ) -> Any:
        """A dict with `text`, `output_ids` and `meta_info`; for a batch, a list of them.

        With `stream`, an iterator of such dicts, each with everything so far and the prompt's
        `index`. No chat template is applied. Every prompt is checked before any of them runs.
        """
        prompts = normalise(
            prompt,
            input_ids,
            sampling_params,
            image_data=image_data,
            routed_dp_rank=routed_dp_rank,
            data_parallel_rank=data_parallel_rank,
        )
        requests = list(map(self._intake.make_request, self._intake.check(prompts)))
        if stream:
            return self._stream(requests)
        with self._scheduled(requests):
            for request in requests:
                while not request.finish_reason:
                    self._step()
        results = [request.result() for request in requests]
        return results if prompts.batched else results[0]

    def shutdown(self) -> None:
        """Frees the weights and the KV cache."""
        with self._lock:
            if self._ahead:
                self._ahead[1]()  # its graph must outlive it
            self._runner = self._ahead = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _stream(self, requests: list[Request]) -> Iterator[dict[str, Any]]:
        shown = dict.fromkeys(range(len(requests)), 0)
        with self._scheduled(requests):
            while shown:
                with self._lock:
                    news = [
                        {**requests[index].result(), "index": index}
                        for index, count in shown.items()
                        if requests[index].generated > count or requests[index].finish_reason
                    ]
                for result in news:
                    shown[result["index"]] = len(result["output_ids"])
                    if result["meta_info"]["finish_reason"]:
                        del shown[result["index"]]
                    yield result
                if not news:
                    self._step()

    @contextmanager
    def _scheduled(self, requests: list[Request]) -> Iterator[None]:
        """However the caller leaves, its requests stop and their pages are returned."""
        with self._lock:
            for request in requests:
                self._scheduler.add(request)
        try:
            yield
        finally:
            for request in requests:
                request.abort()
            # Garbage collection can close a stream in the middle of a step, even on its thread.
            # Then the next step retires the requests.
            if self._lock.acquire(blocking=False):
                try:
                    self._scheduler.retire()
                finally:
                    self._lock.release()

    def _step(self) -> None:
        with self._lock:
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
                for request, (_, end), token in zip(
                    step.requests, step.spans, wait(), strict=False
                ):
                    if end == len(request.tokens) and not request.finish_reason:
                        request.append(token)
            except BaseException:
                self._ahead = None
                self._scheduler.preempt_all()
                raise


def _launch(runner: Runner, step: Step | None) -> _Launched | None:
    if step is None:
        return None
    runner.launch(step)
    return step, runner.download()


def _require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a positive integer, got {value!r}")
