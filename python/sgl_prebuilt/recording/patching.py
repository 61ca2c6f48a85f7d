"""Stands in for some of Triton's methods, in the versions that are known to allow it."""

import warnings
from collections.abc import Callable
from typing import Any

import triton

from sgl_prebuilt.errors import RecordingError

TESTED = ((3, 6), (3, 9))


def check_triton() -> None:
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    tested = " and ".join(f"{major}.{minor}" for major, minor in TESTED)
    problem = f"recordings are tested with Triton {tested}, and this is {triton.__version__}"
    if version < min(TESTED):
        raise RecordingError(problem)
    if version not in TESTED:
        warnings.warn(f"sgl-prebuilt: {problem}", stacklevel=1)


def wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Has the method call `wrapper(original, self, ...)`."""
    original = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
