"""LayerNorm and modulation (adaLN), as diffusion transformers use it."""

from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.rows import ceil_div, empty_like
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

#: The elements that a block takes in one round: torch's 128 threads, with 4 each.
_ROUND = 512


def layernorm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`layer_norm(x) * (1 + scale) + shift`, bit-exact with torch if `D` is a multiple of 4.

    `x` is `[B, S, D]`; `scale` and `shift` are `[B, D]` or `[B, 1, D]`, or have a batch of 1.

    The kernel follows torch's vectorised LayerNorm, which also needs `x` aligned to 4 elements, and
    rounds at the same four points. Otherwise the result differs only by rounding.
    """
    out: Tensor = empty_like(x)
    _layernorm_modulate(x, scale, shift, eps, out)
    return out


def check_modulation(name: str, layout: Layout, x: Layout) -> None:
    batch, _, width = x.shape
    if layout.shape[:-1] not in ((batch,), (batch, 1), (1,), (1, 1)):
        raise ValueError(
            f"{name} must have shape [{batch}, {width}] or [{batch}, 1, {width}], "
            f"got {list(layout.shape)}"
        )


def per_batch(modulation: Tensor) -> Tensor:
    return modulation if modulation.dim() == 3 else modulation[:, None]


def _check(x: Layout, scale: Layout, shift: Layout, *_others: object) -> None:
    check_modulation("scale", scale, x)
    check_modulation("shift", shift, x)


def _plan(
    planner: Planner, x: Layout, scale: Layout, shift: Layout, eps: float, out: Layout
) -> Plan:
    if 0 in x.shape:
        return ()
    batch, rows, width = x.shape
    alignment = min(x.alignment, scale.alignment, shift.alignment, out.alignment)
    shape = "general"
    if width % 4 == 0 and alignment >= 4 * x.dtype.itemsize:
        rounds = planner.smallest("adaln", "kRounds", ceil_div(width, _ROUND))
        if rounds * _ROUND >= width:  # the row stays in registers
            shape = f"rounds{rounds}"
    return (
        planner.variant("adaln", f"{TYPE_NAMES[x.dtype]}_{shape}").launch(
            (batch * rows,),
            out=out,
            x=x,
            scale=scale,
            shift=shift,
            out_batch_stride=out.strides[0],
            out_row_stride=out.strides[1],
            x_batch_stride=x.strides[0],
            x_row_stride=x.strides[1],
            scale_stride=scale.strides[0],
            shift_stride=shift.strides[0],
            rows_per_batch=rows,
            width=width,
            eps=eps,
        ),
    )


def _reference(x: Tensor, scale: Tensor, shift: Tensor, eps: float, out: Tensor) -> None:
    scale, shift = per_batch(scale), per_batch(shift)
    out.copy_(functional.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift)


_layernorm_modulate = declare(
    layernorm_modulate,
    {
        "x": Spec(FLOATS, "batch rows width"),
        "scale": Spec("x", "* width"),
        "shift": Spec("x", "* width"),
        "out": Spec("x", "batch rows width", written=True),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)
