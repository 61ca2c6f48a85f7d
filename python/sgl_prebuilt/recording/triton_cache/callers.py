"""Tells what Triton does for a `@triton.jit` launch from what the program asks of it directly.

A served launch needs neither Triton's cache nor its stubs, so the former is not recorded here.
This looks at the stack, which costs a launch nothing.
"""

import sys
import traceback
from typing import Any

_MARK = "_sgl_prebuilt_of_jit"


def is_for_the_jit() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place in (("triton.runtime.jit", "run"), ("triton.runtime.jit", "async_compile")):
            return True
        # The program may load and launch what `run` or `warmup` returned at any later time.
        if place == ("triton.compiler.compiler", "_init_handles"):
            return hasattr(frame.f_locals["self"].src, _MARK)
    return False


def mark_as_the_jits(source: Any) -> None:
    setattr(source, _MARK, True)
