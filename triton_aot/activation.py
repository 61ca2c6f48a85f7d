"""Gated activations: act(gate) * up, in fp32, rounded once."""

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
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        y = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    return y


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
    ACTIVATION: tl.constexpr,
    VEC: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The output is one run of VEC-element vectors, and a program takes BLOCK of them across any
    # row ends. So no lane idles at any width, and there is no tile shape to tune.
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = vector // row_vectors
    outer = row
    if inner_rows != 1:
        outer = row // inner_rows
    inner = row - outer * inner_rows
    column = ((vector - row * row_vectors) * VEC)[:, None] + tl.arange(0, VEC)[None, :]
    source = input + (outer * input_outer + inner * input_inner)[:, None] + column
    target = out + (outer * out_outer + inner * out_inner)[:, None] + column
    present = (vector < vectors)[:, None]

    await_predecessor(PDL)
    gate = tl.load(source, present).to(tl.float32)
    up = tl.load(source + row_vectors * VEC, present).to(tl.float32)
    tl.store(target, activate(gate, ACTIVATION) * up, present)
