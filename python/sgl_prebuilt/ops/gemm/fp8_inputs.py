"""Rounds a product's input to FP8 on Hopper, with a scale for each token."""

import torch

from sgl_prebuilt.ops.common.fp8_scales import FP8, Scales
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

#: The columns that one thread loads at once.
_THREAD_COLUMNS = 32


def plan_rounding(
    planner: Planner, input: Layout, gains: Layout | None = None, eps: float = 0.0
) -> tuple[Plan, Layout, Scales]:
    """With `gains`, an RMSNorm comes first."""
    tokens, width = input.shape
    rounded, scales = planner.scratch(FP8, tokens, width), planner.scratch(torch.float32, tokens)
    threads = planner.smallest("linear_inputs", "kThreads", ceil_div(width, _THREAD_COLUMNS))
    rounding = planner.variant(
        "linear_inputs", f"{TYPE_NAMES[input.dtype]}_threads{threads}"
    ).launch(
        (tokens,),
        out=rounded,
        scales=scales,
        input=input,
        gains=gains,
        input_stride=input.strides[0],
        width=width,
        eps=eps,
    )
    return (rounding,), rounded, Scales(scales, 1)
