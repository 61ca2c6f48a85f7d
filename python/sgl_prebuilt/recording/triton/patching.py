"""Stands in for some of Triton's methods."""

from collections.abc import Callable
from typing import Any


def wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Has the method call `wrapper(original, self, ...)`."""
    original = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
