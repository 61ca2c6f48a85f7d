"""Text generation, shaped like SGLang's offline engine."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sgl_prebuilt.inference.core import Core, CoreOptions
from sgl_prebuilt.inference.prompts import normalise
from sgl_prebuilt.inference.request import Request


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
        options = CoreOptions(
            model_path=model_path,
            dtype=dtype,
            device=device,
            context_length=context_length,
            max_total_tokens=max_total_tokens,
            max_running_requests=max_running_requests,
            page_size=page_size,
            chunked_prefill_size=chunked_prefill_size,
            attention_backend=attention_backend,
            disable_cuda_graph=disable_cuda_graph,
            load_format=load_format,
            prefill_graph=prefill_graph,
        )
        self._core = core = Core(options)
        self._intake = core.intake
        self.device, self.dtype, self.prefill_policy = core.device, core.dtype, core.prefill_policy
        self.attention_backend = core.prefill_policy.backend
        self.context_length = core.intake.context_length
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
            self._core.shutdown()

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
                self._core.add(request)
        try:
            yield
        finally:
            for request in requests:
                self._core.abort(request)
            # Garbage collection can close a stream in the middle of a step, even on its thread.
            # Then the next step retires the requests.
            if self._lock.acquire(blocking=False):
                try:
                    self._core.retire()
                finally:
                    self._lock.release()

    def _step(self) -> None:
        with self._lock:
            self._core.step()
