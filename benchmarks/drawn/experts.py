"""A whole MoE layer beside SGLang's, and beside only the two products of CUTLASS's grouped GEMM."""

import random
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.drawn.contest import OURS, Contest, Entrant, Entrants, copies_of
from benchmarks.drawn.models import MOST_TOKENS, Model, draw_model, draw_size

TWO_PRODUCTS = "CUTLASS's two products"


class Experts(NamedTuple):
    model: Model
    tokens: int

    def __str__(self) -> str:
        model = self.model
        return (
            f"{model.name}: top {model.top_k} of {model.experts}, "
            f"{model.hidden} x {model.intermediate}, {self.tokens} tokens"
        )

    def contest(self, device: str) -> Contest:
        model = self.model
        pairs, per_expert = self.tokens * model.top_k, 3 * model.hidden * model.intermediate
        layer = _Layer(self, copies_of(2 * per_expert * min(pairs, model.experts), device), device)
        entrants: Entrants = {
            OURS: layer.ours,
            "SGLang": layer.of_sglang,
            TWO_PRODUCTS: layer.two_products,
        }
        size = 2 * per_expert * len(layer.ids[0].unique()) + 2 * layer.x.nbytes
        work = 2 * pairs * per_expert, size
        return Contest(entrants, len(layer.ids), layer.expected(), *work, False, (TWO_PRODUCTS,))


def draw_experts(draw: random.Random) -> Experts:
    return Experts(draw_model(draw, lambda model: model.experts), draw_size(draw, MOST_TOKENS))


class _Layer:
    """Its copies are other choices of experts, and other weights if all would fit the cache."""

    def __init__(self, shape: Experts, copies: int, device: str) -> None:
        hidden, inner, experts = shape.model.hidden, shape.model.intermediate, shape.model.experts
        self.x = randn(shape.tokens, hidden, device=device)
        choices = torch.rand(copies, shape.tokens, experts, device=device).topk(shape.model.top_k)
        self._shares, self.ids = choices.values.softmax(2), choices.indices.int()
        weights = [
            (
                randn(experts, 2 * inner, hidden, device=device).div_(hidden**0.5),
                randn(experts, hidden, inner, device=device).div_(inner**0.5),
            )
            for _ in range(min(copies, copies_of(6 * experts * inner * hidden, device)))
        ]
        self._weights = [weights[copy % len(weights)] for copy in range(copies)]

    def ours(self) -> Entrant:
        return partial(self._whole, sp.fused_moe)

    def of_sglang(self) -> Entrant:
        return partial(self._whole, partial(_sglangs_layer(), filter_expert=False))

    def two_products(self) -> Entrant:
        """It gets its rows already sorted by expert."""
        (experts, _, inner), pairs = self._weights[0][1].shape, self.ids[0].numel()
        ends = [ids.flatten().bincount(minlength=experts).cumsum(0).int() for ids in self.ids]
        rows = randn(pairs, self.x.shape[1], device=self.x.device.type)
        activated = randn(pairs, inner, device=self.x.device.type)

        def call(copy: int) -> Tensor:
            torch._grouped_mm(rows, self._weights[copy][0].mT, ends[copy])
            return torch._grouped_mm(activated, self._weights[copy][1].mT, ends[copy])

        return call

    def expected(self) -> Tensor:
        total, (first, second) = torch.zeros_like(self.x, dtype=torch.float32), self._weights[0]
        for expert in self.ids[0].unique().tolist():
            tokens, ranks = torch.where(self.ids[0] == expert)
            gate, up = (self.x[tokens] @ first[expert].T).chunk(2, 1)
            out = (functional.silu(gate) * up) @ second[expert].T
            total[tokens] += out * self._shares[0][tokens, ranks, None]
        return total

    def _whole(self, layer: Any, copy: int) -> Tensor:
        result: Tensor = layer(self.x, *self._weights[copy], self._shares[copy], self.ids[copy])
        return result


@cache
def _sglangs_layer() -> Any:
    """That of SGLang 0.5.17, with its default settings and no process group."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy"), role="scheduler")
    fused_moe.get_tp_group = lambda: None
    return fused_moe.fused_experts_impl
