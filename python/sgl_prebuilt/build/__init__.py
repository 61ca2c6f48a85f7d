"""Kernel sources to a pack. A variant list imports its vocabulary from here."""

from sgl_prebuilt.build.declarations import CudaKernel, Excluded, Expression, TritonKernel, Variant
from sgl_prebuilt.pack.targets import Target

__all__ = ["CudaKernel", "Excluded", "Expression", "Target", "TritonKernel", "Variant"]
