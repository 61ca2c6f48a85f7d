"""Python imports this at start-up under `sgl-prebuilt record` and `run`, in child processes too."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


class _TritonRefused:
    """For a Python that cannot record or serve: it may run, but not launch kernels unnoticed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "triton":
            raise RuntimeError(f"install this release of sgl-prebuilt for {sys.executable}")


def _run_shadowed_file() -> None:
    here = Path(__file__).parent
    others = [folder for folder in sys.path if Path(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_shadowed_file()
finally:
    try:
        from sgl_prebuilt.recording.activation import start_from_environment
    except ImportError:
        sys.meta_path.insert(0, _TritonRefused())
    else:
        start_from_environment()
