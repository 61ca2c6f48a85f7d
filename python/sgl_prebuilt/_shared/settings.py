"""This package's environment variables, under their two spellings.

SGLang warns about every variable that starts with SGL_. So `record` and `run` pass SGL_PREBUILT_X
on as SGLPREBUILT_X, which means the same.
"""

import os
from collections.abc import Mapping

_USUAL, _QUIET = "SGL_PREBUILT_", "SGLPREBUILT_"


def setting(name: str) -> str | None:
    """The value of SGL_PREBUILT_`name`."""
    return os.environ.get(_USUAL + name, os.environ.get(_QUIET + name))


def respelled(environment: Mapping[str, str]) -> dict[str, str]:
    usual = {name: value for name, value in environment.items() if name.startswith(_USUAL)}
    others = {name: value for name, value in environment.items() if name not in usual}
    return others | {_QUIET + name.removeprefix(_USUAL): value for name, value in usual.items()}
