"""The build backend: scikit-build-core, once this Python has proved able to build.

make runs this file for the check alone. It keeps to the syntax of Pythons that it has to refuse.
"""

import json
import os
import runpy
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def require_fit_python() -> None:
    pinned = json.loads((ROOT / "wheels/flavours.json").read_text())["triton"]
    why_unfit = runpy.run_path(str(ROOT / "python/sgl_prebuilt/build/pythons.py"))["why_unfit"]
    reason = why_unfit(os.environ.get("SGL_PREBUILT_TRITON") or pinned)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        reason = "a free-threaded Python cannot build an abi3 wheel. Use one such as python3.12."
    if reason:
        sys.exit(f"error: {reason}")


require_fit_python()
if __name__ != "__main__":
    from scikit_build_core.build import *  # noqa: F403
