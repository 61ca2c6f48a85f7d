"""Gated activations. A row of the input is the gate half, then the up half."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.rows import ceil_div, empty_like, paired_rows
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.device import Device, Plan
from sgl_prebuilt.runtime.op import declare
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


def _check(input: Layout, out: Layout) -> None:
    width = input.shape[-1]
    if width != 2 * out.shape[-1]:
        if width % 2:
            raise ValueError(f"the last dimension of input must be even, got {width}")
        raise ValueError(f"the last dimension of out must be {width // 2}, got {out.shape[-1]}")


def _plan(activation: str, device: Device, input: Layout, out: Layout) -> Plan:
    if 0 in out.shape:
        return ()
    width = out.shape[-1]
    aligned = input.alignment == out.alignment == 16 and width * out.dtype.itemsize % 16 == 0
    variant = f"{TYPE_NAMES[out.dtype]}_{activation}_{'vector' if aligned else 'general'}"
    kernel = device.function("gated_activation", variant)
    rows, *geometry = paired_rows(input, out)
    row_vectors = width // kernel.constants["VEC"]
    grid = (ceil_div(rows * row_vectors, kernel.constants["BLOCK"]),)
    return (kernel.launch(grid, out, input, rows * row_vectors, row_vectors, *geometry),)


def _declare(
    public: Callable[..., Tensor], name: str, activation: Callable[[Tensor], Tensor]
) -> Callable[..., None]:
    def reference(input: Tensor, out: Tensor) -> None:
        gate, up = input.float().tensor_split(2, dim=-1)
        out.copy_(activation(gate) * up)

    tensors = {"input": Spec(FLOATS, "... gate_up"), "out": Spec("input", "... n", written=True)}
    return declare(public, tensors, check=_check, plan=partial(_plan, name), reference=reference)


_silu_and_mul = _declare(silu_and_mul, "silu", functional.silu)
_gelu_and_mul = _declare(gelu_and_mul, "gelu", functional.gelu)
_gelu_tanh_and_mul = _declare(
    gelu_tanh_and_mul, "gelu_tanh", partial(functional.gelu, approximate="tanh")
)
