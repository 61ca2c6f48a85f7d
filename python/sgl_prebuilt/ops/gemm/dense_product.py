"""A matrix product and what is fused into it, as the plans of its kernels see it."""

from typing import Any, NamedTuple

from sgl_prebuilt.ops.common.fp8_scales import Scales
from sgl_prebuilt.ops.common.packed_weights import PackedWeight
from sgl_prebuilt.runtime.tensors import Layout


class DenseProduct(NamedTuple):
    """`out = residual + scale * silu_and_mul(rmsnorm(input) @ weight.T + bias)`."""

    input: Layout
    weight: Layout
    out: Layout
    bias: Layout | None
    weight_scales: Scales
    input_scales: Scales = Scales()
    gains: Layout | None = None
    eps: float = 0.0
    gated: bool = False
    #: Whether the gate is GELU's form with tanh, instead of SiLU.
    gelu: bool = False
    residual: Layout | None = None
    scale: float = 1.0
    constant_weight: bool = False
    #: If the weights have four bits. `weight` is then its values.
    packed: PackedWeight | None = None

    def linear_arguments(self) -> dict[str, Any]:
        """Those that the kernels for a few tokens have in common."""
        return {
            "out": self.out,
            "bias": self.bias,
            "residual": self.residual,
            "out_stride": self.out.strides[0],
            "residual_stride": (self.residual or self.out).strides[0],
            "tokens": self.out.shape[0],
            "outputs": self.out.shape[1],
            "scale": self.scale,
            "input": self.input,
            "gains": self.gains,
            "input_stride": self.input.strides[0],
            "width": self.input.shape[1],
            "gated": self.gated,
            "gelu": self.gelu,
            "constant_weight": self.constant_weight,
            "eps": self.eps,
            **self.weight_scales.launch_arguments("weight"),
        }
