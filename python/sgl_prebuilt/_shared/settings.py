"""This package's environment variables, under their two spellings.

SGLang warns about every variable that starts with SGL_. So `record` and `run` pass SGL_PREBUILT_X
on as SGLPREBUILT_X, which means the same.
"""

import os
from collections.abc import Mapping

_USUAL, _QUIET = "SGL_PREBUILT_", "SGLPREBUILT_"


def setting(name: str) -> str | None:
    """`name` is the usual spelling."""
    return os.environ.get(name, os.environ.get(_quiet(name)))


def respelled(environment: Mapping[str, str]) -> dict[str, str]:
    usual = {name: value for name, value in environment.items() if name.startswith(_USUAL)}
    others = {name: value for name, value in environment.items() if name not in usual}
    return others | {_quiet(name): value for name, value in usual.items()}


def _quiet(name: str) -> str:
    return _QUIET + name.removeprefix(_USUAL)
