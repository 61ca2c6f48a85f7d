"""Programmatic dependent launch, as in cuda/common/common.cuh."""

import triton
import triton.language as tl


@triton.jit
def await_predecessor(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
