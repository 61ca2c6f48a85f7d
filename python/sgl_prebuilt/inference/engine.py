"""Text generation, with the interface of SGLang's offline engine."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from sgl_prebuilt.errors import NumericalError
from sgl_prebuilt.inference.core import Core, CoreOptions
from sgl_prebuilt.inference.requests.prompts import each_sample, normalise
from sgl_prebuilt.inference.requests.request import Request

Result = TypeVar("Result")


class Engine:
    """A model from a folder or a hub name, on one GPU or the CPU.

    Threads may share an engine; their requests are batched together. Ctrl-C, or any other
    exception, stops only the requests of the call that it interrupts. If the weights or the KV
    cache do not fit, the error is both an `Error` and a `torch.OutOfMemoryError`, and says what to
    lower. docs/reference/engine.md describes the arguments.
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
        quantization: str | None = None,
        kv_cache_dtype: str | torch.dtype = "auto",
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
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
        )
        self._core = core = Core(options)
        self._intake = core.intake
        self.device, self.dtype, self.prefill_policy = core.device, core.dtype, core.prefill_policy
        self.quantization, self.kv_cache_dtype = core.quantization, core.kv_cache_dtype
        self.attention_backend = core.prefill_policy.backend
        self.context_length = core.intake.context_length
        self._lock = threading.RLock()  # an RLock, since `_locked` must know which thread holds it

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

        With `tools`, the template named `tool_use` is used if there is one. transformers' own
        options, such as `continue_final_message`, are refused.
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
        return_logprob: bool | Sequence[bool] | None = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        return_text_in_logprobs: bool = False,
    ) -> Any:
        """A dict with `text`, `output_ids` and `meta_info`; for a batch or `n` > 1, a list.

        With `stream`, an iterator of such dicts, each with everything so far and the prompt's
        `index`. No chat template is applied. Every prompt is checked before any of them runs.

        `sampling_params`, `image_data` and the options for log-probabilities may have an entry for
        each prompt. A prompt's `n` samples are next to each other. A prompt that starts with BOS
        gets no second one. An engine's only rank is 0.

        `text` never ends inside a character, and is empty without a tokenizer. A stream holds back
        what may be the start of a stop string, and dropping it stops its requests. `finish_reason`
        is `{"type": "stop", "matched": ...}` or `{"type": "length", "length": ...}`. The `results`
        of a `NumericalError` has every prompt's result.
        """
        self._core.require_running()
        prompts = normalise(
            prompt,
            input_ids,
            sampling_params,
            image_data=image_data,
            routed_dp_rank=routed_dp_rank,
            data_parallel_rank=data_parallel_rank,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            return_text_in_logprobs=return_text_in_logprobs,
        )
        requests = [
            self._intake.make_request(checked._replace(params=params))
            for checked in self._intake.check(prompts)
            for params in each_sample(checked.params)
        ]
        if stream:
            return self._stream(requests, prompts.has_many_results)
        try:
            self._locked(self._add, requests)
            for request in requests:
                while not request.finish_reason:
                    self._locked(self._core.step)
        finally:
            self._abort(requests)
        self._locked(self._core.retire)
        self._raise_failure(requests, prompts.has_many_results)
        results = [request.result(self._intake.spell) for request in requests]
        return results if prompts.has_many_results else results[0]

    def shutdown(self) -> None:
        """Frees the weights, the vision tower, the KV cache and the graphs."""
        self._locked(self._core.shutdown)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _stream(self, requests: list[Request], batched: bool) -> Iterator[dict[str, Any]]:
        # For each unfinished request's index, the number of tokens yielded so far.
        shown = dict.fromkeys(range(len(requests)), 0)
        try:
            self._locked(self._add, requests)
            while shown:
                news = self._locked(self._new_results, requests, shown)
                for result in news:
                    index = result["index"]
                    shown[index] = len(result["output_ids"])
                    if result["meta_info"]["finish_reason"]:
                        del shown[index]
                    if index in shown or not requests[index].error:
                        yield result
                if not news:
                    self._locked(self._core.step)
        finally:
            self._abort(requests)
        self._locked(self._core.retire)
        self._raise_failure(requests, batched)

    def _add(self, requests: list[Request]) -> None:
        for request in requests:
            self._core.add(request)

    def _abort(self, requests: list[Request]) -> None:
        """Takes no lock, since the garbage collector can close a stream in the middle of a step.
        The next step frees their pages."""
        for request in requests:
            self._core.abort(request)

    def _new_results(self, requests: list[Request], shown: dict[int, int]) -> list[dict[str, Any]]:
        self._core.repair()
        return [
            {**requests[index].result(self._intake.spell), "index": index}
            for index, count in shown.items()
            if requests[index].generated > count or requests[index].finish_reason
        ]

    def _locked(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError(
                "the engine was called from inside one of its own steps, probably by a signal "
                "handler; set a flag there, and call the engine afterwards"
            )
        try:
            with self._lock:
                return function(*arguments)
        except BaseException:
            # Ctrl-C can arrive just as `with` takes or releases the lock, and leave it held. If
            # this thread does not hold it, release() raises.
            with suppress(RuntimeError):
                self._lock.release()
            raise

    def _raise_failure(self, requests: list[Request], batched: bool) -> None:
        for index, request in enumerate(requests):
            if request.error:
                error = NumericalError(
                    f"prompt {index}: {request.error}" if batched else request.error
                )
                error.results = [request.result(self._intake.spell) for request in requests]
                raise error
