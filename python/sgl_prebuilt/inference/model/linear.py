"""A projection with the ops around it: one fused op, or a GEMM where that is faster."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sgl_prebuilt import ops
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.ops.common.fp8_scales import BLOCK, FP8, dequantise
from sgl_prebuilt.ops.gemm.linear import has_tiles, tokens_per_pass
from sgl_prebuilt.ops.gemm.quant_groups import FOR_PRODUCTS

_ACTIVATIONS = {
    "silu": ops.silu_and_mul,
    "gelu": ops.gelu_and_mul,
    "gelu_tanh": ops.gelu_tanh_and_mul,
}
_FUSED_ACTIVATIONS = None, "silu", "gelu_tanh"
#: Up to so many tokens, a product with so many bytes of weights mostly waits for them.
_STREAMING_TOKENS, _STREAMING_BYTES = 256, 24e6


@dataclass
class Linear:
    """`scale * activation(rmsnorm(x) @ weight.T + bias)`."""

    weight: Matrix
    bias: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0
    activation: str | None = None
    scale: float = 1.0

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._fuses(x):
            return self._fused(x, None, out)
        y = self._project(x, out)
        if self.activation:
            y = _ACTIVATIONS[self.activation](y)
        return y if self.scale == 1 else y.mul_(self.scale)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        plain = self.bias is None and self.norm is None and self.activation is None
        if self._fuses(x):
            self._fused(x, residual, residual)
        elif plain and self.weight.scales is None:
            residual.addmm_(x, self.weight.values.T, alpha=self.scale)
        else:
            residual += self(x)

    def add_after(self, first: "Linear", x: Tensor) -> None:
        """`x += self(first(x))`. SiLU joins the quantisation of the result, if there is one."""
        if self.weight.quantises_inputs and first.activation == "silu" and not self._fuses(x):
            x.add_(self._in_fp8(first._project(x), gated=True), alpha=self.scale)
        else:
            self.add_to(x, first(x))

    @cached_property
    def _most_in_one_pass(self) -> int:
        """`fused_linear` beats a GEMM for as long as it reads the weights once."""
        suits = self.weight.values.itemsize <= 2 and self.activation in _FUSED_ACTIVATIONS
        return tokens_per_pass(self.weight.values) if suits else 0

    @cached_property
    def _most_in_tiles(self) -> float:
        """Its kernel for many tokens wins where it saves a launch, or streams large weights."""
        weight = self.weight
        is_widened = weight.scales is not None and not weight.quantises_inputs
        if not self._most_in_one_pass or is_widened or not has_tiles(weight.values):
            return 0
        if self.activation or weight.quantises_inputs:
            return math.inf
        return _STREAMING_TOKENS if weight.values.nbytes >= _STREAMING_BYTES else 0

    def _fuses(self, x: Tensor) -> bool:
        if self.weight.packed:
            return self.activation in _FUSED_ACTIVATIONS
        # The tiles take only 16-bit inputs.
        return len(x) <= max(self._most_in_one_pass, self._most_in_tiles if x.itemsize == 2 else 0)

    def _fused(self, x: Tensor, residual: Tensor | None, out: Tensor | None) -> Tensor:
        gated = self.activation is not None
        if self.weight.packed:
            return self._in_four_bits(x, out, gated, residual, self.scale)
        return ops.fused_linear(
            *(x, self.weight.values, self.bias, self.norm, self.eps, gated, residual, self.scale),
            constant_weight=True,
            out=out,
            weight_scale=self.weight.scales,
            fp8_inputs=self.weight.quantises_inputs,
            gelu=self.activation == "gelu_tanh",
        )

    def _project(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Only the model's head, which is never FP8, is given `out`."""
        if self.weight.packed:
            return self._in_four_bits(x, out)
        if self.norm is not None:
            x = ops.rmsnorm(x, self.norm, self.eps)
        if self.weight.quantises_inputs:
            return self._in_fp8(x)
        weight = self.weight.values
        if self.weight.scales is not None:
            weight = dequantise(weight, self.weight.scales).to(x.dtype)
        if self.bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(self.bias, x, weight.T, out=out)

    def _in_four_bits(
        self,
        x: Tensor,
        out: Tensor | None,
        gated: bool = False,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        assert self.weight.packed
        if self.weight.order is not None:
            x = x.index_select(1, self.weight.order)
        return ops.fused_linear_4bit(
            *(x, *self.weight.packed, self.bias, self._ordered_norm, self.eps),
            *(gated, residual, scale),
            constant_weight=True,
            out=out,
            gelu=self.activation == "gelu_tanh",
        )

    @cached_property
    def _ordered_norm(self) -> Tensor | None:
        """Made by the first call, which comes after loading and is never captured in a graph."""
        if self.norm is None or self.weight.order is None:
            return self.norm
        return self.norm.index_select(0, self.weight.order)

    def _in_fp8(self, x: Tensor, *, gated: bool = False) -> Tensor:
        weight, weight_scales = self._by_columns
        quantised = x.new_empty((len(x), len(weight)), dtype=FP8)
        scales = x.new_empty((len(x), -(-len(weight) // BLOCK)), dtype=torch.float32)
        ops.sgl_per_token_group_quant_8bit(
            x, quantised, scales, *FOR_PRODUCTS, fuse_silu_and_mul=gated
        )
        return ops.fp8_scaled_mm(quantised, weight, scales, weight_scales, x.dtype, self.bias)

    @cached_property
    def _by_columns(self) -> tuple[Tensor, Tensor]:
        assert self.weight.scales is not None
        return self.weight.values.T, self.weight.scales.T
