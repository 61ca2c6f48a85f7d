"""SGLang's Triton kernels, loaded from its installed files without importing the package."""

import importlib.util
import sys
import types
from pathlib import Path
from typing import Any


def sglang_kernel(file: str) -> Any:
    """A file under sglang/kernels/ops. `pip install --no-deps sglang==0.5.18` provides them."""
    _stand_in("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: True, get_jit_cuda_arch=None)
    _stand_in("sglang.srt.utils.common", is_sm121=lambda: False)
    _stand_in(
        "sglang.srt.utils.custom_op", register_custom_op=lambda op=None, **_: op or (lambda f: f)
    )
    _load("diffusion/triton/numerics.py")
    return _load(file)


def _stand_in(name: str, **members: object) -> None:
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)


def _load(file: str) -> Any:
    package = importlib.util.find_spec("sglang")
    if package is None or package.origin is None:
        raise SystemExit("this benchmark needs its peer: pip install --no-deps sglang==0.5.18")
    name = "sglang.kernels.ops." + file.removesuffix(".py").replace("/", ".")
    path = Path(package.origin).parent / "kernels/ops" / file
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
