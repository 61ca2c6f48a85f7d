"""Text generation, shaped like SGLang's offline engine."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.attention import PREFILL_BACKENDS
from sgl_prebuilt.inference.checkpoint import locate
from sgl_prebuilt.inference.config import read_config
from sgl_prebuilt.inference.kv_cache import PagePool, allocate_cache, bytes_per_token
from sgl_prebuilt.inference.model import Model
from sgl_prebuilt.inference.output_text import OutputText
from sgl_prebuilt.inference.placement import (
    cache_budget,
    choose_device,
    choose_dtype,
)
from sgl_prebuilt.inference.prefill_policy import resolve_prefill
from sgl_prebuilt.inference.prompts import normalise
from sgl_prebuilt.inference.request import Request
from sgl_prebuilt.inference.runner import Runner
from sgl_prebuilt.inference.sampling_params import SamplingParams
from sgl_prebuilt.inference.scheduler import Scheduler, Step
from sgl_prebuilt.inference.tokenizer import Tokenizer
from sgl_prebuilt.inference.weights import Weights

_log = logging.getLogger("sgl_prebuilt")

#: A text with more characters than this for each token of context is refused without tokenising.
_MAX_CHARACTERS_PER_TOKEN = 128

#: A step that is running, and a function that waits for its tokens.
_Launched = tuple[Step, Callable[[], list[int]]]


class Engine:
    """A model from a folder or a hub name, on one GPU or the CPU. See docs/inference.md.

    Threads may share an engine; their requests are batched together.
    """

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
        self._config = config = read_config(self._folder)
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
        self.context_length = context_length or config.rope.context_length
        if self.context_length > config.rope.context_length:
            raise ValueError(
                f"context_length is {context_length}, but the model's own limit is "
                f"{config.rope.context_length}"
            )
        has_tokenizer = (self._folder / "tokenizer.json").exists()
        self._tokenizer = Tokenizer(self._folder) if has_tokenizer else None
        self._eos_ids = config.eos_ids
        if self._tokenizer and (eos := self._tokenizer.eos_id) is not None:
            self._eos_ids |= {eos}

        source = self._folder if load_format == "auto" else None
        model = Model(config, Weights(self.dtype, self.device), source, self.context_length)
        if max_total_tokens is None:
            affordable = cache_budget(self.device) // bytes_per_token(config, self.dtype)
            usable = max_running_requests * (self.context_length + page_size)
            max_total_tokens = max(min(affordable, usable, 2**30), 1)
        self._pool = PagePool(-(-max_total_tokens // page_size), page_size)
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
        return self._tokenizer is not None and self._tokenizer.has_chat_template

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
        text = self._require_tokenizer().render_chat(
            messages, add_generation_prompt=add_generation_prompt, **variables
        )
        return self._encode(text, add_special_tokens=False) if tokenize else text

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
    ) -> Any:
        """A dict with `text`, `output_ids` and `meta_info`; for a batch, a list of them.

        With `stream`, an iterator of such dicts, each with everything so far and the prompt's
        `index`. No chat template is applied. Every prompt is checked before any of them runs.
        """
        prompts = normalise(prompt, input_ids, sampling_params)
        requests = []
        for index, (given, params) in enumerate(prompts.items):
            try:
                requests.append(self._make_request(given, params))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if prompts.batched else error) from None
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

    def _make_request(self, prompt: str | list[int], params: SamplingParams) -> Request:
        ids = self._encode(prompt) if isinstance(prompt, str) else prompt
        if not ids:
            raise ValueError("the prompt is empty")
        if min(ids) < 0 or max(ids) >= self._config.vocabulary:
            raise ValueError(
                f"token ids must be from 0 to {self._config.vocabulary - 1}, "
                f"got {min(ids) if min(ids) < 0 else max(ids)}"
            )
        limit, what = min(
            (self.context_length, "the context length"),
            (self._pool.pages * self._pool.page_size, "the KV cache (max_total_tokens)"),
            key=lambda pair: pair[0],
        )
        new = max(limit - len(ids), 1) if params.max_new_tokens is None else params.max_new_tokens
        if len(ids) + new > limit:
            raise ValueError(
                f"the request is too long: {len(ids)} prompt tokens and {new} new ones "
                f"(max_new_tokens) exceed {what} of {limit}"
            )
        tokenizer = self._require_tokenizer() if params.stop else self._tokenizer
        text = OutputText(tokenizer, ids, params) if tokenizer else None
        return Request(ids, params, new, self._eos_ids, text)

    def _encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise ValueError(
                f"the prompt is too long: {len(text)} characters, for a context length of "
                f"{self.context_length} tokens"
            )
        return self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens)

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise CheckpointError(
                f"{self._folder} has no tokenizer.json, so it takes input_ids and no text"
            )
        return self._tokenizer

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
                request.finish_reason = request.finish_reason or {"type": "abort"}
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
