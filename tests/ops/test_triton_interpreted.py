"""The real plans of the Triton ops, in Triton's interpreter, against the references.

The interpreter rounds bf16 differently from a GPU, so this keeps to fp16 and fp32.
"""

import itertools
import re
from unittest import mock

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.flavours import load_matrix
from support import commands
from support.fp8 import random_fp8

_gaps = itertools.count(1)


def spaced(*shape, dtype, gap=None):
    """Random, with strides that no other tensor has, and room behind it for a wrong stride."""
    gap = gap or next(_gaps) % 7 * 4 + 1
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, (-(-strides[0] * size // 8) + gap) * 8)
    return torch.randn(2**19).to(dtype).as_strided(shape, strides)


def activation(dtype):
    x, out = spaced(3, 4, 48, dtype=dtype), spaced(3, 4, 24, dtype=dtype)
    return lambda: sp.gelu_tanh_and_mul(x, out.zero_())


def other_activations(dtype):
    x, weights = spaced(5, 44, dtype=dtype), torch.rand(5).half()
    return lambda: torch.cat(
        [sp.gelu_and_mul(x), *(sp.moe_silu_and_mul(x, weights, None, i) for i in (True, False))]
    )


def alignment(_):
    ids = torch.randint(-1, 7, (9, 5))[:, :3]

    def call():
        results = [torch.zeros(2, n, dtype=torch.int32) for n in (48, 12, 1)]
        for drop in (0, 1):
            rows = [result[drop] for result in results]
            sp.moe_align_block_size(ids, 7, 4, *rows, rows[2], False, drop)
        return torch.cat(results, 1)

    return call


def prefill_attention(dtype):
    q, out = spaced(21, 2, 24, dtype=dtype), spaced(21, 2, 24, dtype=dtype)
    k, v = (spaced(12, 8, 2, 24, dtype=dtype, gap=30) for _ in range(2))
    table = torch.randint(12, (2**10, 5)).int()[:5, :4]
    lengths = torch.tensor([30, 9, 11, 4, 4]).int()
    starts = torch.tensor([0, 18, 18, 21, 0, 0]).int()

    # So few tokens would be decoded.
    @mock.patch("sgl_prebuilt.ops.attention.prefill_attention.suits_rows_alone", lambda *_: False)
    def call():
        return sp.paged_prefill_attention(q, k, v, table, lengths, starts, 0.3, out.zero_())

    return call


def grouped_gemm(dtype):
    x, weights = spaced(10, 40, dtype=dtype), spaced(3, 24, 40, dtype=dtype)
    blocks, out = sp.moe_align(torch.randint(-1, 3, (10, 2)), 16, 3), spaced(20, 24, dtype=dtype)
    return lambda: sp.moe_grouped_gemm(x, weights, *blocks, 16, 2, out.zero_())


def moe_layer(dtype):
    x, w1, w2 = (spaced(*shape, dtype=dtype) / 4 for shape in ((5, 24), (3, 32, 24), (3, 24, 16)))
    routes = torch.rand(5, 2), torch.randint(-1, 3, (5, 2))
    return lambda: sp.fused_moe(x, w1, w2, *routes)


def fp8_moe_layer(dtype):
    (w1, of_w1, _), (w2, of_w2, _) = (
        random_fp8(3, *shape, form=form, device="cpu", deviation=0.05)
        for shape, form in (((160, 144), "block"), ((144, 80), "row"))
    )
    x, routes = spaced(25, 144, dtype=dtype), (torch.rand(25, 2), torch.randint(-1, 3, (25, 2)))
    return lambda: sp.fused_moe(x, w1, w2, *routes, w1_scale=of_w1, w2_scale=of_w2)


def fp8_gemm(dtype):
    a, of_a, _ = random_fp8(37, 150, form="group", device="cpu")
    b, of_b, _ = random_fp8(131, 150, form="block", device="cpu", deviation=0.1)
    bias = torch.randn(131).to(dtype)
    return lambda: sp.fp8_scaled_mm(a, b.T, of_a, of_b.T, dtype, bias)


def agrees(call, expected):
    return torch.allclose(call().float(), expected.float(), rtol=4e-3, atol=4e-3)


def check_every_plan():
    from support.interpreted_plans import KERNELS, interpreted

    torch.manual_seed(0)
    seen = set()
    cases = activation, other_activations, alignment, prefill_attention, grouped_gemm, moe_layer
    cases += fp8_moe_layer, fp8_gemm
    for case, dtype in itertools.product(cases, (torch.float32, torch.float16)):
        call = case(dtype)
        expected = call().clone()
        with interpreted() as launched:
            assert agrees(call, expected), (case, dtype)
        seen.update(kernel for kernel, _ in launched)
        if dtype is torch.float16 and case in (activation, prefill_attention, grouped_gemm):
            check_that_swapped_strides_show(call, expected, *launched[0])
    assert seen >= KERNELS.keys()


def check_that_swapped_strides_show(call, expected, kernel, arguments):
    from support.interpreted_plans import interpreted

    strides = [name for name in arguments if re.search(r"_stride|(input|out)_(in|out)", name)]
    if kernel == "moe_grouped_gemm":  # without scales, their strides are not used
        strides = [name for name in strides if arguments[name]]
    assert len(strides) >= 4
    for a, b in itertools.pairwise(strides):
        with interpreted(lambda given, a=a, b=b: given.update({a: given[b], b: given[a]})):
            assert not agrees(call, expected), f"{kernel}: swapping {a} and {b} changed nothing"


@pytest.mark.toolchain
def test_the_plans_give_the_references_results_and_not_with_swapped_strides():
    path = triton_toolchain(load_matrix().triton).path, commands.ROOT / "triton_aot", commands.TESTS
    script = f"import runpy; runpy.run_path({__file__!r})['check_every_plan']()"
    commands.python("-B", "-c", script, path=path, env={"TRITON_INTERPRET": "1"})
