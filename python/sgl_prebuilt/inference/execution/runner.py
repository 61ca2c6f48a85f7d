"""Runs the scheduler's steps on the model: prefill piecewise or eagerly, decode as one graph."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgl_prebuilt.graphs.breakable import BreakableGraph
from sgl_prebuilt.inference.execution.piecewise import (
    MAX_GRAPH_TOKENS,
    PiecewiseLayers,
    token_bucket,
)
from sgl_prebuilt.inference.execution.sampler import draw, penalised
from sgl_prebuilt.inference.execution.scoring import (
    PromptRun,
    ScoredRows,
    StepScores,
    prompt_runs,
    score_outputs,
    score_prompts,
)
from sgl_prebuilt.inference.execution.step_inputs import (
    PackedInputs,
    bucket,
    fill_sampling,
    step_fields,
)
from sgl_prebuilt.inference.model.attention import PrefillAttention
from sgl_prebuilt.inference.model.batch import DecodeBatch, PrefillBatch
from sgl_prebuilt.inference.model.decoder import KvCache, Model
from sgl_prebuilt.inference.requests.request import ImageFeatures
from sgl_prebuilt.inference.scheduling.scheduler import Step

#: The shortest context that gets a decode graph of its own.
_MIN_GRAPH_TOKENS = 256
_MAX_DECODE_GRAPHS = 512


def _padded_batch(requests: int) -> int:
    return bucket(requests, 32)


class StepResults(NamedTuple):
    tokens: list[int]
    #: Whether each row's logits were NaN or infinite.
    invalid: list[int]
    scores: StepScores | None


class Runner:
    """A step leaves a row for each request in `logits` and `sampled`, until the next step."""

    def __init__(
        self,
        model: Model,
        kv_cache: KvCache,
        max_requests: int,
        prefill_backend: type[PrefillAttention],
        *,
        decode_graphs: bool,
        prefill_graphs: bool,
    ) -> None:
        self._model, self._kv_cache, self._prefill_backend = model, kv_cache, prefill_backend
        self._page_size = kv_cache[0][0].shape[1]
        self._device = kv_cache[0][0].device
        self._piecewise = None
        if prefill_graphs:
            self._piecewise = PiecewiseLayers(model, kv_cache, prefill_backend.host_us)
        self._decoders: dict[tuple[int, int], _Decoder] = {}
        rows = _padded_batch(max_requests)
        self.logits = model.embedding.new_empty((rows, model.config.vocabulary))
        #: Each row's token, then whether its logits were invalid. One copy fetches both.
        self._outputs = model.embedding.new_zeros((2, rows), dtype=torch.int32)
        #: Decode steps also read their input here, so one can follow another without the host.
        self.sampled = self._outputs[0]
        self._run_decoder = partial(_run_decoder, model, kv_cache, self.logits, self._outputs)
        self._scores: StepScores | None = None
        self._decode_graphs = None
        if decode_graphs:
            self._decode_graphs = BreakableGraph(
                self._run_decoder, max_graphs=_MAX_DECODE_GRAPHS, device=self._device
            )
        # Two, since a step's tokens are read while the next step's are on their way.
        pinned = self._device.type == "cuda"
        self._downloads = list(torch.empty((2, 2, rows), dtype=torch.int32, pin_memory=pinned))

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        runs, prompts = self._prefill(step) if step.prefill else self._decode(step)
        self._scores = None
        if any(request.scores for request in step.requests):
            self._scores = StepScores(runs, prompts, score_outputs(step, self.logits, self.sampled))

    @torch.inference_mode()
    def download(self, rows: int) -> Callable[[], StepResults]:
        """Starts copying the last step's results to the host. The returned function waits."""
        scores = self._scores
        self._downloads.reverse()
        outputs = self._downloads[0].copy_(self._outputs, non_blocking=True)
        on_gpu = self._device.type == "cuda"
        arrived = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def wait() -> StepResults:
            if arrived is not None:
                arrived.synchronize()
            tokens, invalid = outputs.numpy()[:, :rows].tolist()
            return StepResults(tokens, invalid, scores)

        return wait

    def _prefill(self, step: Step) -> tuple[list[PromptRun], ScoredRows | None]:
        requests, size = step.requests, self._page_size
        starts = [0, *accumulate(end - start for start, end in step.spans)]
        max_pages = max(len(request.pages) for request in requests)
        tokens = rows = starts[-1]
        piecewise = self._piecewise
        if piecewise and tokens <= piecewise.max_tokens:
            rows = token_bucket(tokens)
        else:
            piecewise = None
        counts = dict.fromkeys(("tokens", "positions", "slots"), rows)
        runs = prompt_runs(step, starts)
        outputs = [start - 1 for start in starts[1:]] + [row for run in runs for row in run.rows]
        targets = [token for run in runs for token in run.targets]
        counts |= {"starts": len(starts), "outputs": len(outputs), "targets": len(targets)}
        inputs = PackedInputs(
            step_fields(len(requests), max_pages)
            | {k: (torch.int32, n) for k, n in counts.items()},
            self._device,
        )
        table = inputs.host["table"].reshape(len(requests), -1)
        for row, (request, (start, end)) in enumerate(zip(requests, step.spans, strict=True)):
            table[row, : len(request.pages)] = request.pages
            positions = np.arange(start, end)
            slots = table[row, positions // size] * size + positions % size
            slots[positions < request.shared_tokens] = -1
            columns = {"tokens": request.tokens[start:end], "positions": positions, "slots": slots}
            for name, values in columns.items():
                inputs.host[name][starts[row] : starts[row + 1]] = values
        inputs.host["slots"][tokens:] = -1
        inputs.fill("seq_lens", [end for _, end in step.spans])
        inputs.fill("starts", starts)
        inputs.fill("outputs", outputs)
        inputs.fill("targets", targets)
        fill_sampling(inputs, requests)
        inputs.upload()
        given = inputs.device
        attention = self._prefill_backend(
            given["table"].view(len(requests), -1), given["seq_lens"], given["starts"], step.spans
        )
        model, batch = self._model, PrefillBatch(given["positions"], given["slots"], attention)
        x = model.embed(given["tokens"])
        for request, span, first_row in zip(requests, step.spans, starts, strict=False):
            if request.images:
                _insert_images(x[first_row:], request.images, *span)
        wanted = given["outputs"]
        if piecewise:
            x = piecewise(x, batch, tokens).index_select(0, wanted)
        elif tokens <= MAX_GRAPH_TOKENS:  # as a graph would; little could be saved
            x = model.run_layers(x, batch, self._kv_cache).index_select(0, wanted)
        else:
            x = model.run_layers(x, batch, self._kv_cache, wanted)
        logits = model.head(x[: len(requests)], out=self.logits[: len(requests)])
        if any(request.token_counts for request in requests):
            logits = penalised(logits, requests, None)
        draw(logits, given, self._outputs)
        if not runs:
            return runs, None
        scored, width = x[len(requests) :], model.config.vocabulary
        return runs, score_prompts(runs, model.head, scored, given["targets"], width)

    def _decode(self, step: Step) -> tuple[list[PromptRun], None]:
        requests = step.requests
        rows = _padded_batch(len(requests)) if self._decode_graphs else len(requests)
        longest = max(_MIN_GRAPH_TOKENS // self._page_size, *(len(r.pages) for r in requests))
        key = rows, 1 << (longest - 1).bit_length()
        if key not in self._decoders:
            if not self._decode_graphs:
                self._decoders.clear()
            self._decoders[key] = _Decoder(*key, self._device)
        decoder = self._decoders[key]
        decoder.load(step)
        if not step.chained:
            tokens = torch.tensor([request.tokens[-1] for request in requests], dtype=torch.int32)
            self.sampled[: len(requests)].copy_(tokens, non_blocking=True)
        penalises = any(request.token_counts for request in requests)
        unseen = self.sampled[: len(requests)].clone() if penalises and step.chained else None
        (self._decode_graphs or self._run_decoder)(decoder)
        if penalises:  # drawn again, so that other steps' graphs need not know of penalties
            logits = penalised(self.logits[: len(requests)], requests, unseen)
            draw(logits, decoder.inputs.device, self._outputs)
        return [], None


def _insert_images(x: Tensor, images: ImageFeatures, start: int, end: int) -> None:
    """`x` begins with the embedding of position `start`."""
    first, last = bisect_left(images.positions, start), bisect_left(images.positions, end)
    rows = torch.tensor(images.positions[first:last], dtype=torch.int64) - start
    x[rows.to(x.device, non_blocking=True)] = images.rows[first:last].to(x)


def _run_decoder(
    model: Model, kv_cache: KvCache, logits: Tensor, outputs: Tensor, decoder: "_Decoder"
) -> None:
    inputs = decoder.inputs.device
    x = model.embed(outputs[0, : len(inputs["seq_lens"])])
    model.run_layers(x, decoder.batch, kv_cache)
    draw(model.head(x, out=logits[: len(x)]), inputs, outputs)


class _Decoder:
    """The inputs of decode steps of one size. A padding row has no context, and stores nothing."""

    def __init__(self, rows: int, max_pages: int, device: torch.device) -> None:
        self.inputs = PackedInputs(step_fields(rows, max_pages), device)
        on_device = self.inputs.device
        self.batch = DecodeBatch(on_device["table"].view(rows, -1), on_device["seq_lens"])
        self._table = self.inputs.host["table"].reshape(rows, -1)
        # For each row of the page table: the list it was filled from, and how many were copied.
        self._filled: list[tuple[list[int], int]] = [([], 0)] * rows

    def load(self, step: Step) -> None:
        inputs, requests = self.inputs, step.requests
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
        inputs.fill("seq_lens", [end for _, end in step.spans])
        inputs.upload()
