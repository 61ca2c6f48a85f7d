"""One valid call of each op, for the tests that hold for all of them."""

import torch


def op_samples(dtype=torch.bfloat16, rows=5, width=64):
    """Arguments by op name, on the CPU. `width` must be even."""

    def floats(*shape):
        return torch.randn(shape).to(dtype)

    def ints(values):
        return torch.as_tensor(values, dtype=torch.int32)

    def caches():
        return floats(20, 16, 2, width), floats(20, 16, 2, width)

    index = ints(range(rows))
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
            *(ints(range(20)).repeat(rows, 1), index * 70 + 1),
        ),
        "sample": (
            *(floats(rows, width), torch.ones(rows), index.long(), index),
            *(index + 9, torch.full((rows,), 0.9)),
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
