"""Kernel sources to a pack. A variant list imports its vocabulary from here."""

from sgl_prebuilt.build.declarations import CudaKernel, Excluded, TritonKernel, Variant
from sgl_prebuilt.pack.targets import Target

__all__ = ["CudaKernel", "Excluded", "Target", "TritonKernel", "Variant"]
