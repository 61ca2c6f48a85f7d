"""This package's environment variables, under their two spellings.

SGLang warns about every variable that starts with SGL_. So `record` and `run` pass SGL_PREBUILT_X
on as SGLPREBUILT_X, which means the same.
"""

import os
from collections.abc import Mapping

_USUAL, _QUIET = "SGL_PREBUILT_", "SGLPREBUILT_"
#: Those that a user may set. The reference page is made from this.
VARIABLES = {
    "SGLPREBUILT": "`on` (or `1`), `strict` or `off`: whether the installed wheels are served",
    "SGLPREBUILT_ALLOW": "Names of what may compile all the same, separated by commas",
    "SGLPREBUILT_MISSES": "A folder to collect misses in, for `freeze --misses`",
    "SGLPREBUILT_SGLANG": "`1` (or `on`): SGLang runs its decoder layers on this package's kernels",
    "SGL_PREBUILT_CUDA": "The flavour to build, such as `cu129`",
    "SGL_PREBUILT_ARCHS": "The targets to build, such as `80,90a`, `all` or `recorded`",
    "SGL_PREBUILT_TRITON": "The release of Triton that declared kernels are built with",
    "SGL_PREBUILT_CUDA_HOME": "Your own CUDA toolkit to build with, of the flavour's release",
    "SGL_PREBUILT_CACHE": "Where toolchains are kept; default `~/.cache/sgl-prebuilt`",
    "SGL_PREBUILT_API_KEY": "The key that `serve` requires",
    "SGL_PREBUILT_TENSOR_ACCESS": "`attributes`: the launcher reads tensors as on an older torch",
}


def setting(name: str) -> str | None:
    """`name` is the usual spelling."""
    return os.environ.get(name, os.environ.get(_quiet(name)))


def respelled(environment: Mapping[str, str]) -> dict[str, str]:
    usual = {name: value for name, value in environment.items() if name.startswith(_USUAL)}
    others = {name: value for name, value in environment.items() if name not in usual}
    return others | {_quiet(name): value for name, value in usual.items()}


def _quiet(name: str) -> str:
    return _QUIET + name.removeprefix(_USUAL)
