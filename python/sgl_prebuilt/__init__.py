"""Prebuilt CUDA and Triton kernels for LLM inference.

Importing this package imports no torch and makes no driver call. The ops appear in
`torch.ops.sgl_prebuilt` as soon as torch is imported too, in either order.
"""

from __future__ import annotations

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from importlib.machinery import PathFinder as _PathFinder

from sgl_prebuilt._shared import op_names as _op_names
from sgl_prebuilt._shared.import_hook import after_import as _after_import
from sgl_prebuilt.errors import (
    BuildError as BuildError,
    CheckpointError as CheckpointError,
    DriverError as DriverError,
    Error as Error,
    NumericalError as NumericalError,
    PackError as PackError,
    RecordingError as RecordingError,
    UnsupportedError as UnsupportedError,
)

TYPE_CHECKING = False  # typing is slow to import, and every Python that is served imports this
if TYPE_CHECKING:
    from typing import Any

    from sgl_prebuilt._version import __version__ as __version__
    from sgl_prebuilt.capture.activation import use_recorded_kernels as use_recorded_kernels
    from sgl_prebuilt.compilers.triton.bundled import use_bundled_kernels as use_bundled_kernels
    from sgl_prebuilt.graphs.breakable import BreakableGraph as BreakableGraph
    from sgl_prebuilt.graphs.capture import eager_break as eager_break
    from sgl_prebuilt.inference.engine import Engine as Engine
    from sgl_prebuilt.inference.model.attention import (
        PrefillAttention as PrefillAttention,
        register_attention_backend as register_attention_backend,
    )
    from sgl_prebuilt.integrations.sana.guard import BitExactGuard as BitExactGuard
    from sgl_prebuilt.integrations.sana.patch import (
        patch_sana as patch_sana,
        unpatch_sana as unpatch_sana,
    )
    from sgl_prebuilt.ops import *  # noqa: F403
    from sgl_prebuilt.ops.common.packed_weights import (
        PackedWeight as PackedWeight,
        pack_int4 as pack_int4,
        pack_mxfp4 as pack_mxfp4,
    )
    from sgl_prebuilt.runtime.kernels import load_kernels as load_kernels
    from sgl_prebuilt.runtime.tensor_map import tensor_map as tensor_map

#: The module of each public name that is imported on first use, apart from the ops.
_HOMES = {
    "__version__": "_version",
    "Engine": "inference.engine",
    "PrefillAttention": "inference.model.attention",
    "register_attention_backend": "inference.model.attention",
    "BreakableGraph": "graphs.breakable",
    "eager_break": "graphs.capture",
    "patch_sana": "integrations.sana.patch",
    "unpatch_sana": "integrations.sana.patch",
    "BitExactGuard": "integrations.sana.guard",
    "PackedWeight": "ops.common.packed_weights",
    "pack_int4": "ops.common.packed_weights",
    "pack_mxfp4": "ops.common.packed_weights",
    "load_kernels": "runtime.kernels",
    "tensor_map": "runtime.tensor_map",
    "use_recorded_kernels": "capture.activation",
    "use_bundled_kernels": "compilers.triton.bundled",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    home = "ops" if name in _op_names.OP_NAMES else _HOMES.get(name)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if home.startswith("ops"):
        _import_module(f"{__name__}._shared.extras").require_torch("ops")
    value = globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
    return value


def __dir__() -> list[str]:
    errors = (name for name in list(globals()) if name.endswith("Error"))
    return sorted([*errors, *_HOMES, *_op_names.OP_NAMES])


def _register_ops() -> None:
    from sgl_prebuilt._shared.extras import is_new_enough_torch

    # This runs inside the program's `import torch`, which a torch too old for the ops must survive.
    if not is_new_enough_torch(getattr(torch := _sys.modules["torch"], "__version__", "")):
        return
    if not (_os.environ.get("SGLPREBUILT") or _os.environ.get("SGL_PREBUILT")):
        _import_module(f"{__name__}.ops")
        return
    # That variable imports this package into programs that never asked for its ops.
    namespace = torch.ops.sgl_prebuilt
    usual = type(namespace)

    def on_first_use(self: object, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        namespace.__class__ = usual
        _import_module(f"{__name__}.ops")
        return getattr(namespace, name)

    namespace.__class__ = type(usual.__name__, (usual,), {"__getattr__": on_first_use})


# The builder runs from the source tree, where there is no launcher yet.
if _PathFinder.find_spec(f"{__name__}._launcher", _sys.modules[__name__].__path__):
    _after_import("torch", _register_ops)
