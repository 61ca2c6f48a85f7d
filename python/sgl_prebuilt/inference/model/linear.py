"""A projection with the ops around it: one kernel for a few tokens, and cuBLAS for more."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sgl_prebuilt import ops
from sgl_prebuilt.ops.linear import tokens_per_pass

_ACTIVATIONS = {
    "silu": ops.silu_and_mul,
    "gelu": ops.gelu_and_mul,
    "gelu_tanh": ops.gelu_tanh_and_mul,
}


@dataclass
class Linear:
    """`scale * activation(rmsnorm(x) @ weight.T + bias)`."""

    weight: Tensor
    bias: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0
    activation: str | None = None
    scale: float = 1.0

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._fuses(x):
            return self._fused(x, None, out)
        if self.norm is not None:
            x = ops.rmsnorm(x, self.norm, self.eps)
        if self.bias is None:
            y = torch.mm(x, self.weight.T, out=out)
        else:
            y = torch.addmm(self.bias, x, self.weight.T, out=out)
        if self.activation:
            y = _ACTIVATIONS[self.activation](y)
        return y if self.scale == 1 else y.mul_(self.scale)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self._fuses(x):
            self._fused(x, residual, residual)
        elif self.bias is None and self.norm is None and self.activation is None:
            residual.addmm_(x, self.weight.T, alpha=self.scale)
        else:
            residual += self(x)

    @cached_property
    def _most_fused(self) -> int:
        """`fused_linear` beats cuBLAS for as long as it reads the weights once."""
        suits = self.weight.itemsize == 2 and self.activation in (None, "silu")
        return tokens_per_pass(self.weight) if suits else 0

    def _fuses(self, x: Tensor) -> bool:
        return len(x) <= self._most_fused

    def _fused(self, x: Tensor, residual: Tensor | None, out: Tensor | None) -> Tensor:
        gated = self.activation is not None
        return ops.fused_linear(
            *(x, self.weight, self.bias, self.norm, self.eps, gated, residual, self.scale),
            constant_weight=True,
            out=out,
        )
