"""The kernels are launched as usual. Those in the wheel's pack are not compiled again."""

import sgl_prebuilt
from layer_ops.gating import swish_gate

__all__ = ["swish_gate"]
__version__ = "1.4.0"

sgl_prebuilt.use_bundled_kernels(__name__)
