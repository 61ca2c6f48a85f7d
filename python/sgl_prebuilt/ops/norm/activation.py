"""Gated activations, dense and for MoE. Unless interleaved, a row is `[gate, up]`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.rows import ceil_div, empty_like, fits_vectors, paired_rows
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`: `[..., 2 * n]` to `[..., n]`."""
    if out is None:
        out = empty_like(input, shrink=2)
    _silu_and_mul(input, out)
    return out


def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gelu(gate) * up`, with the exact GELU."""
    if out is None:
        out = empty_like(input, shrink=2)
    _gelu_and_mul(input, out)
    return out


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """`gelu(gate) * up`, with the tanh approximation."""
    if out is None:
        out = empty_like(input, shrink=2)
    _gelu_tanh_and_mul(input, out)
    return out


def moe_silu_and_mul(
    gateup: Tensor,
    topk_weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_interleaved: bool = True,
) -> Tensor:
    """`silu(gate) * up * weight`: `[m, 2 * n]` to a new `[m, n]`, with `[m]` weights or none.

    If interleaved, `gate` is in the even columns and `up` in the odd ones.

    Both layouts give the bits of `((gate * sigmoid(gate)) * up) * weight`.
    """
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"moe_silu_and_mul: out_dtype must be one of {FLOATS}, got {out_dtype!r}")
    out: Tensor = empty_like(gateup, 2, out_dtype)
    _moe_silu_and_mul(gateup, topk_weights, use_interleaved, out)
    return out


def _check_widths(name: str, input: Layout, out: Layout) -> None:
    width = input.shape[-1]
    if width != 2 * out.shape[-1]:
        if width % 2:
            raise ValueError(f"the last dimension of {name} must be even, got {width}")
        raise ValueError(f"the last dimension of out must be {width // 2}, got {out.shape[-1]}")


#: The codes that the kernel's load_weights expects; 0 means no weights.
_WEIGHT_TYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


def plan_activation(
    form: str, planner: Planner, input: Layout, out: Layout, weights: Layout | None = None
) -> Plan:
    """`weights` is `[rows]`, or `[tokens, top_k]` with a value for each row."""
    if 0 in out.shape:
        return ()
    width = out.shape[-1]
    aligned = fits_vectors(width, input, out)
    types = f"{TYPE_NAMES[input.dtype]}_{TYPE_NAMES[out.dtype]}"
    kernel = planner.variant(
        "gated_activation", f"{types}_{form}_{'vector' if aligned else 'general'}"
    )
    rows, inner_rows, input_outer, input_inner, out_outer, out_inner = paired_rows(input, out)
    if (
        weights and len(weights.shape) == 2
    ):  # the outer row index is then the token, and the inner one its slot
        inner_rows, input_inner, out_inner = weights.shape[1], input.strides[0], out.strides[0]
        input_outer, out_outer = inner_rows * input_inner, inner_rows * out_inner
    row_vectors = width // kernel.constants["VEC"]
    vectors = rows * row_vectors
    grid = (ceil_div(vectors, kernel.constants["BLOCK"]),)
    return (
        kernel.launch(
            grid,
            out=out,
            input=input,
            vectors=vectors,
            row_vectors=row_vectors,
            inner_rows=inner_rows,
            input_outer=input_outer,
            input_inner=input_inner,
            out_outer=out_outer,
            out_inner=out_inner,
            weights=weights,
            weights_outer=weights.strides[0] if weights else 0,
            weight_type=_WEIGHT_TYPES[weights.dtype] if weights else 0,
        ),
    )


def _declare(
    public: Callable[..., Tensor], name: str, activation: Callable[[Tensor], Tensor]
) -> Callable[..., None]:
    def reference(input: Tensor, out: Tensor) -> None:
        gate, up = input.float().tensor_split(2, dim=-1)
        out.copy_(activation(gate) * up)

    tensors = {"input": Spec(FLOATS, "... gate_up"), "out": Spec("input", "... n", written=True)}
    return declare(
        public,
        tensors,
        check=partial(_check_widths, "input"),
        plan=partial(plan_activation, name),
        reference=reference,
    )


_silu_and_mul = _declare(silu_and_mul, "silu", functional.silu)
_gelu_and_mul = _declare(gelu_and_mul, "gelu", functional.gelu)
_gelu_tanh_and_mul = _declare(
    gelu_tanh_and_mul, "gelu_tanh", partial(functional.gelu, approximate="tanh")
)


def _moe_check(gateup: Layout, _weights: Layout | None, _interleaved: bool, out: Layout) -> None:
    _check_widths("gateup", gateup, out)


def _moe_plan(
    planner: Planner, gateup: Layout, weights: Layout | None, interleaved: bool, out: Layout
) -> Plan:
    return plan_activation(
        "interleaved" if interleaved else "halves", planner, gateup, out, weights
    )


def _moe_reference(gateup: Tensor, weights: Tensor | None, interleaved: bool, out: Tensor) -> None:
    halves = (gateup[:, 0::2], gateup[:, 1::2]) if interleaved else gateup.tensor_split(2, dim=1)
    # torch's CPU kernels round differently for each memory layout, so always use the same one.
    gate, up = (half.float().contiguous() for half in halves)
    result = gate * gate.sigmoid() * up
    out.copy_(result if weights is None else result * weights.float()[:, None])


_moe_silu_and_mul = declare(
    moe_silu_and_mul,
    {
        "gateup": Spec(FLOATS, "rows gate_up"),
        "topk_weights": Spec(FLOATS, "rows"),
        "out": Spec(FLOATS, "rows n", written=True),
    },
    check=_moe_check,
    plan=_moe_plan,
    reference=_moe_reference,
)
