"""A layer's matrix products beside cuBLAS, and in FP8 beside sgl_kernel's and torch's."""

import random
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

import sgl_prebuilt as sp
from benchmarks.common.tensors import quantised, randn
from benchmarks.drawn.contest import OURS, Contest, Entrant, Entrants, copies_of
from benchmarks.drawn.models import MOST_TOKENS, draw_model, draw_size


class Product(NamedTuple):
    name: str
    tokens: int
    #: Of the weight.
    rows: int
    width: int
    is_fp8: bool

    def __str__(self) -> str:
        return f"{self.name}: {self.rows} x {self.width}, {self.tokens} tokens"

    def contest(self, device: str) -> Contest:
        element = 1 if self.is_fp8 else 2
        x = randn(self.tokens, self.width, device=device)
        weights = [
            randn(self.rows, self.width, device=device) / self.width**0.5
            for _ in range(copies_of(element * self.rows * self.width, device))
        ]
        entrants, expected = (_in_fp8 if self.is_fp8 else _in_bf16)(x, weights)
        operations = 2 * self.tokens * self.rows * self.width
        size = element * (self.rows + self.tokens) * self.width + 2 * self.tokens * self.rows
        return Contest(entrants, len(weights), expected, operations, size, self.is_fp8)


def draw_product(draw: random.Random, is_fp8: bool) -> Product:
    model = draw_model(draw)
    layers = {
        "QKV": ((model.heads + 2 * model.kv_heads) * model.head_dim, model.hidden),
        "output": (model.hidden, model.heads * model.head_dim),
    }
    if not model.experts:
        layers["gate and up"] = 2 * model.intermediate, model.hidden
        layers["down"] = model.hidden, model.intermediate
    layer = draw.choice(list(layers))
    return Product(f"{model.name}, {layer}", draw_size(draw, MOST_TOKENS), *layers[layer], is_fp8)


def _in_bf16(x: Tensor, weights: list[Tensor]) -> tuple[Entrants, Tensor]:
    entrants: Entrants = {
        OURS: lambda: lambda copy: sp.fused_linear(x, weights[copy], constant_weight=True),
        "cuBLAS": lambda: lambda copy: x @ weights[copy].T,
    }
    return entrants, x.float() @ weights[0].float().T


def _in_fp8(x: Tensor, weights: list[Tensor]) -> tuple[Entrants, Tensor]:
    """With a scale for each token and each output."""
    (a, of_a), pairs = quantised(x), list(map(quantised, weights))

    def entrant(multiply: Callable[..., Tensor]) -> Entrant:
        return lambda copy: multiply(a, pairs[copy][0].T, of_a, pairs[copy][1], torch.bfloat16)

    def of_torch(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, dtype: torch.dtype) -> Tensor:
        return torch._scaled_mm(a, b, of_a, of_b.T, out_dtype=dtype, use_fast_accum=True)

    entrants: Entrants = {
        OURS: lambda: entrant(sp.fp8_scaled_mm),
        "sgl_kernel": lambda: entrant(import_module("sgl_kernel").fp8_scaled_mm),
        "torch": lambda: entrant(of_torch),
    }
    return entrants, (a.float() * of_a) @ (pairs[0][0].float() * pairs[0][1]).T
