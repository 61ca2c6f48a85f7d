"""Runs the scheduler's steps on the model: prefill eagerly, decode as a CUDA graph."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgl_prebuilt.inference.attention import DecodeAttention, PrefillAttention
from sgl_prebuilt.inference.model import Batch, Model
from sgl_prebuilt.inference.request import Request
from sgl_prebuilt.inference.scheduler import Step
from sgl_prebuilt.inference.step_inputs import (
    PackedInputs,
    fill_sampling,
    request_fields,
    token_fields,
)
from sgl_prebuilt.ops import sample
from sgl_prebuilt.runtime.graphs import GraphPool

#: The shortest context that gets a decode graph of its own.
_MIN_GRAPH_TOKENS = 1024


class Output(NamedTuple):
    """A row for each request, and maybe padding. The next step may overwrite it."""

    tokens: Tensor
    logits: Tensor


class Runner:
    def __init__(
        self, model: Model, kv_cache: list[tuple[Tensor, Tensor]], *, use_graphs: bool
    ) -> None:
        self._model, self._kv_cache = model, kv_cache
        self._page_size = kv_cache[0][0].shape[1]
        self._device = kv_cache[0][0].device
        self._graphs = GraphPool(self._device) if use_graphs else None
        self._decoders: dict[tuple[int, int], _Decoder] = {}

    @torch.inference_mode()
    def run(self, step: Step) -> Output:
        return self._prefill(step.requests) if step.prefill else self._decode(step.requests)

    def _prefill(self, requests: list[Request]) -> Output:
        lengths = [len(request.tokens) for request in requests]
        ends = list(accumulate(lengths))
        fields = {**token_fields(ends[-1]), **request_fields(len(requests))}
        inputs = PackedInputs({**fields, "outputs": (torch.int32, len(requests))}, self._device)
        for request, length, end in zip(requests, lengths, ends, strict=True):
            positions = np.arange(length)
            page, offset = np.divmod(positions, self._page_size)
            slots = np.array(request.pages)[page] * self._page_size + offset
            slots[: request.shared_tokens] = -1
            for name, values in (
                ("tokens", request.tokens),
                ("positions", positions),
                ("slots", slots),
            ):
                inputs.host[name][end - length : end] = values
        inputs.fill("seq_lens", lengths)
        inputs.fill("outputs", [end - 1 for end in ends])
        fill_sampling(inputs, requests)
        inputs.upload()
        return self._forward(inputs.device, PrefillAttention(lengths))

    def _decode(self, requests: list[Request]) -> Output:
        # Sizes are rounded up, so that few graphs serve every batch and context.
        rows = _batch_bucket(len(requests)) if self._graphs else len(requests)
        longest = max(_MIN_GRAPH_TOKENS // self._page_size, *(len(r.pages) for r in requests))
        key = rows, 1 << (longest - 1).bit_length()
        if key not in self._decoders:
            if not self._graphs:
                self._decoders.clear()
            self._decoders[key] = _Decoder(*key, self._page_size, self._device)
        decoder = self._decoders[key]
        decoder.load(requests)

        def forward() -> Output:
            return self._forward(decoder.inputs.device, decoder.attention)

        if not self._graphs:
            return forward()
        if decoder.replay is None:
            decoder.replay = self._graphs.capture(forward)
        return decoder.replay()

    def _forward(
        self, inputs: dict[str, Tensor], attention: PrefillAttention | DecodeAttention
    ) -> Output:
        batch = Batch(
            inputs["tokens"], inputs["positions"], inputs["slots"], attention, inputs.get("outputs")
        )
        logits = self._model(batch, self._kv_cache)
        # With the length as its offset, a request draws alike in any batch, and after preemption.
        names = ("temperature", "seeds", "seq_lens", "top_k", "top_p")
        return Output(sample(logits, *(inputs[name] for name in names)), logits)


class _Decoder:
    """The inputs of decode steps of one size. A padding row has no tokens, and stores nothing."""

    def __init__(self, rows: int, max_pages: int, page_size: int, device: torch.device) -> None:
        fields = {**token_fields(rows), **request_fields(rows)}
        self.inputs = PackedInputs({**fields, "table": (torch.int32, rows * max_pages)}, device)
        on_device = self.inputs.device
        self.attention = DecodeAttention(on_device["table"].view(rows, -1), on_device["seq_lens"])
        self.replay: Callable[[], Output] | None = None
        self._table = self.inputs.host["table"].reshape(rows, -1)
        self._page_size = page_size
        # For each row, the list of pages that it was last filled from, and how much of it.
        self._filled: list[tuple[list[int], int]] = [([], 0)] * rows

    def load(self, requests: list[Request]) -> None:
        inputs, size = self.inputs, self._page_size
        regrouped = False
        for row, request in enumerate(requests):
            pages, done = self._filled[row]
            if pages is not request.pages:
                regrouped, done = True, 0
            if done < len(request.pages):
                self._table[row, done : len(request.pages)] = request.pages[done:]
                self._filled[row] = request.pages, len(request.pages)
        if regrouped:
            fill_sampling(inputs, requests)
            self._filled[len(requests) :] = [([], 0)] * (len(self._filled) - len(requests))
        positions = [len(request.tokens) - 1 for request in requests]
        slots = [
            r.pages[p // size] * size + p % size for r, p in zip(requests, positions, strict=True)
        ]
        inputs.fill("tokens", [request.tokens[-1] for request in requests])
        inputs.fill("positions", positions)
        inputs.fill("slots", slots, padding=-1)
        inputs.fill("seq_lens", [position + 1 for position in positions])
        inputs.upload()


def _batch_bucket(size: int) -> int:
    """A power of two up to 32, and then a multiple of 32."""
    return 1 << (size - 1).bit_length() if size <= 32 else size + -size % 32
