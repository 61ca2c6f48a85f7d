"""One valid call of each op, for the tests that hold for all of them."""

import torch

import sgl_prebuilt as sp


def op_samples(dtype=torch.bfloat16, rows=5, width=64):
    """Arguments by op name, on the CPU. `width` must be even."""

    def floats(*shape):
        return torch.randn(shape).to(dtype)

    def ints(values):
        return torch.as_tensor(values, dtype=torch.int32)

    def fp8(*shape):
        return torch.randn(shape).to(torch.float8_e4m3fn)

    def caches():
        return floats(20, 16, 2, width), floats(20, 16, 2, width)

    def packed(*shape):
        scales = floats(*shape[:-1], -(-shape[-1] // 32)) / 32
        return sp.pack_int4(torch.randint(16, shape), scales, group_size=32)

    index = ints(range(rows))
    routes = torch.randint(4, (rows, 2), dtype=torch.int32)
    routed = torch.zeros(rows, 2), torch.zeros_like(routes), floats(rows, 9)
    slots = ints([*range(rows), *[rows] * (32 - rows)])
    return {
        "rmsnorm": (floats(rows, width), floats(width)),
        "gemma_rmsnorm": (floats(rows, width), floats(width)),
        "fused_add_rmsnorm": (floats(rows, width), floats(rows, width), floats(width)),
        "gemma_fused_add_rmsnorm": (floats(rows, width), floats(rows, width), floats(width)),
        "silu_and_mul": (floats(rows, 2 * width),),
        "gelu_and_mul": (floats(rows, 2 * width),),
        "gelu_tanh_and_mul": (floats(rows, 2 * width),),
        "rotary_embedding": (
            *(index, floats(rows, 4 * width), floats(rows, 2 * width)),
            *(width, torch.randn(32, width)),
        ),
        "store_kv": (floats(rows, 2, width), floats(rows, 2, width), *caches(), index),
        "paged_decode_attention": (
            *(floats(rows, 4, width), *caches()),
            *(ints(range(20)).repeat(rows, 3), index * 200 + 1),
        ),
        "paged_prefill_attention": (
            *(floats(rows, 4, width), *caches(), ints(range(20)).view(2, 10)),
            *(ints([30, 99]), ints([0, rows // 2, rows])),
        ),
        "rope_and_store_kv": (
            *(floats(rows, 8, width), index, torch.randn(32, width), *caches(), index),
            *(floats(width), floats(width)),
        ),
        "fused_linear": (
            floats(rows, width),
            floats(48, width),
            floats(48),
            floats(width),
            1e-6,
            True,
            floats(rows, 24),
        ),
        "fused_linear_4bit": (floats(rows, width), *packed(48, width), floats(48), floats(width)),
        "sample": (
            *(floats(rows, width), torch.ones(rows), index.long(), index),
            *(index + 9, torch.full((rows,), 0.9)),
        ),
        "top_k_renorm_prob": (floats(rows, width).softmax(1), index + 3),
        "top_p_renorm_prob": (floats(rows, width).softmax(1), 0.8),
        "sgl_per_token_quant_fp8": (
            *(floats(rows, width), fp8(rows, width)),
            torch.zeros(rows, 1),
        ),
        "sgl_per_token_group_quant_8bit": (
            *(floats(rows, width), fp8(rows, width), torch.zeros(rows, -(-width // 16))),
            *(16, 1e-10, -448.0, 448.0),
        ),
        "fp8_scaled_mm": (
            *(fp8(rows, width), fp8(24, width).T, torch.rand(rows, 1), torch.rand(24)),
            *(dtype, floats(24)),
        ),
        "layernorm_modulate": (
            floats(rows, 3, width),
            floats(rows, width),
            floats(rows, 1, width),
            1e-6,
        ),
        "gated_residual": (floats(rows, 3, width), floats(rows, 1, width), floats(rows, 3, width)),
        "bias_silu": (floats(rows, 2 * width), floats(2 * width), True),
        "topk_softmax": (*routed, True, 3.0, torch.randn(9)),
        "topk_sigmoid": (*routed, True, torch.randn(9)),
        # Blocks of one fill the results, so that no uninitialised slot is compared.
        "moe_align": (routes, 1, 4),
        "moe_align_block_size": (
            routes.repeat(1, 20),
            5,
            4,
            *(ints([0] * n) for n in (300, 75, 1, 6)),
        ),
        "moe_silu_and_mul": (floats(rows, 2 * width), floats(rows)),
        "moe_grouped_gemm": (
            floats(rows, width),
            floats(3, 24, width),
            slots,
            ints([2, 0]),
            ints([16]),
            16,
        ),
        "moe_sum": (floats(rows, 3, width), floats(rows, width)),
        "fused_moe": (
            *(floats(rows, width), floats(4, 32, width) / 8, floats(4, width, 16) / 4),
            *(torch.rand(rows, 2), routes),
        ),
        "fused_moe_4bit": (
            *(floats(rows, width), *packed(4, 32, width), *packed(4, width, 16)),
            *(torch.rand(rows, 2), routes),
        ),
    }


OP_NAMES = list(op_samples())


def map_tensors(function, arguments):
    return [function(value) if isinstance(value, torch.Tensor) else value for value in arguments]


def outcome(op, arguments):
    """Every tensor that a call returns or might have changed. The arguments are left alone."""
    arguments = map_tensors(torch.clone, arguments)
    result = op(*arguments)
    results = result if isinstance(result, tuple | list) else [result]
    return [value for value in [*results, *arguments] if isinstance(value, torch.Tensor)]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.float(), b.float(), rtol=0, atol=0)
