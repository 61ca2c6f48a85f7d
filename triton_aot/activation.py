"""Gated activations: act(gate) * up, times a row's weight, in fp32 and rounded once."""

import triton
import triton.language as tl
from pdl import await_predecessor


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which avoids cancellation for negative u.
        y = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    return y


@triton.jit
def load_as(
    values: tl.tensor, index: tl.tensor, present: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    pointers = values.to(tl.pointer_type(TYPE)) + index
    return tl.load(pointers, present, eviction_policy="evict_last").to(tl.float32)


@triton.jit
def load_weights(
    weights: tl.tensor, weight_type: tl.tensor, index: tl.tensor, present: tl.tensor
) -> tl.tensor:
    # A run-time branch, the same in every thread, avoids four times as many variants.
    weight = tl.full(index.shape, 1, tl.float32)
    if weight_type == 1:
        weight = load_as(weights, index, present, tl.float32)
    elif weight_type == 2:
        weight = load_as(weights, index, present, tl.bfloat16)
    elif weight_type == 3:
        weight = load_as(weights, index, present, tl.float16)
    return weight


@triton.jit
def gated_activation(
    out: tl.tensor,
    input: tl.tensor,
    vectors: tl.tensor,
    row_vectors: tl.tensor,
    inner_rows: tl.tensor,
    input_outer: tl.tensor,
    input_inner: tl.tensor,
    out_outer: tl.tensor,
    out_inner: tl.tensor,
    weights: tl.tensor,
    weights_outer: tl.tensor,
    weight_type: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    VEC: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The output is treated as a flat list of VEC-element vectors, and each program takes BLOCK of
    # them, across row boundaries. So no lane idles at any width, and there is no tile shape to
    # tune.
    vector = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    row = vector // row_vectors
    outer = row
    if inner_rows != 1:
        outer = row // inner_rows
    inner = row - outer * inner_rows
    column = (vector - row * row_vectors) * VEC
    source = input + (outer * input_outer + inner * input_inner)
    target = out + (outer * out_outer + inner * out_inner) + column + tl.arange(0, VEC)[None, :]
    present = vector < vectors

    await_predecessor(PDL)
    if INTERLEAVED:
        # Pairs are loaded together and split in registers: strided loads halve the bandwidth.
        pairs = tl.load(source + 2 * column + tl.arange(0, 2 * VEC)[None, :], present)
    else:
        gates = source + column + tl.arange(0, VEC)[None, :]
        gate = tl.load(gates, present)
        up = tl.load(gates + row_vectors * VEC, present)
    if WEIGHTED:
        weight = load_weights(weights, weight_type, outer * weights_outer + inner, present)
    if INTERLEAVED:
        gate, up = tl.split(tl.reshape(pairs, (BLOCK, VEC, 2)))
    result = activate(gate.to(tl.float32), ACTIVATION) * up.to(tl.float32)
    if WEIGHTED:
        result *= weight
    tl.store(target, result, present)
