"""Stands in for some of Triton's methods."""

from collections.abc import Callable
from typing import Any


def wrap(cls: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Has a class's method, or a module's function, call `wrapper(original, ...)`."""
    original = getattr(cls, name)
    setattr(cls, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
