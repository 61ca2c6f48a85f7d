"""Versions of torch, Triton and the engines, as far as their behaviour depends on them."""

import re


def release_of(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
