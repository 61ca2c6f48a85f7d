"""A layer's matrix products with weights of four bits, beside SGLang's Marlin kernel."""

import random
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.drawn.contest import OURS, Contest, Entrant, Entrants, copies_of
from benchmarks.drawn.models import draw_size
from benchmarks.drawn.products import draw_product

_MOST_TOKENS = 8192


class PackedProduct(NamedTuple):
    name: str
    tokens: int
    #: Of the weight.
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.name}: {self.rows} x {self.width}, {self.tokens} tokens"

    @property
    def group_size(self) -> int:
        """128 as in most checkpoints, unless that does not divide a row into several groups."""
        return next(
            (size for size in (128, 64) if self.width % size == 0 and self.width > size), 32
        )

    def contest(self, device: str) -> Contest:
        x = randn(self.tokens, self.width, device=device)
        codes = torch.randint(16, (self.rows, self.width), dtype=torch.uint8, device=device)
        scales = randn(self.rows, -(-self.width // self.group_size), device=device)
        scales /= 4 * self.width**0.5
        weight = sp.pack_int4(codes, scales, group_size=self.group_size)
        size = weight.values.nbytes + scales.nbytes
        copies = copies_of(size, device)
        entrants: Entrants = {
            OURS: partial(_ours, x, weight, copies),
            "Marlin": partial(_marlin, x, codes, scales, copies),
        }
        expected = x.float() @ weight.dequantise().float().T
        operations = 2 * self.tokens * self.rows * self.width
        return Contest(
            entrants, copies, expected, operations, size + x.nbytes + expected.nbytes // 2
        )


def draw_packed_product(draw: random.Random) -> PackedProduct:
    name, _, rows, width, _ = draw_product(draw, is_fp8=False)
    return PackedProduct(name, draw_size(draw, _MOST_TOKENS), rows, width)


def _ours(x: Tensor, weight: sp.PackedWeight, copies: int) -> Entrant:
    weights = [
        weight._replace(values=weight.values.clone(), scales=weight.scales.clone())
        for _ in range(copies)
    ]
    return lambda copy: sp.fused_linear_4bit(x, *weights[copy], constant_weight=True)


def _marlin(x: Tensor, codes: Tensor, scales: Tensor, copies: int) -> Entrant:
    """With the options that SGLang gives a symmetric GPTQ layer."""
    folder, (rows, width) = "sglang.kernels.ops.quantization", codes.shape
    multiply = import_module(f"{folder}.gptq_marlin").gptq_marlin_gemm
    repack = import_module(f"{folder}.gptq_marlin_repack").gptq_marlin_repack
    kind = import_module("sgl_kernel.scalar_type").scalar_types.uint4b8
    as_gptq = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32).T.contiguous()
    values = repack(as_gptq, as_gptq.new_empty(0), width, rows, 4)
    shuffled = scales.T.reshape(-1, 8, 8).mT.reshape(-1, rows)
    weights = [(values.clone(), shuffled.clone()) for _ in range(copies)]
    locks = as_gptq.new_zeros(torch.cuda.get_device_properties(x.device).multi_processor_count)
    others = None, None, None, None, locks, kind, len(x), rows, width
    options = {"use_atomic_add": rows < 2048 <= width, "use_fp32_reduce": True}
    return lambda copy: multiply(x, None, *weights[copy], *others, **options)
