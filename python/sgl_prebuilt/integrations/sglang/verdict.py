"""Whether the plugin would apply on this machine, as far as that is known without a model."""

import os
import sys
from contextlib import redirect_stdout
from importlib import metadata
from typing import TypedDict

from sgl_prebuilt import machine
from sgl_prebuilt.errors import Error
from sgl_prebuilt.integrations.sglang import SWITCH, is_switched_on, names
from sgl_prebuilt.integrations.sglang.requirements import require_gpu


class Verdict(TypedDict):
    version: str
    is_switched_on: bool
    #: Why it would not apply, even if it were switched on.
    obstacles: list[str]


def examine() -> Verdict | None:
    """None if SGLang is not installed. It imports SGLang, which takes some seconds."""
    try:
        version = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return None
    obstacles, is_on = [], False
    try:
        is_on = is_switched_on()
    except ValueError as error:
        obstacles.append(str(error))
    try:
        if gpus := machine.gpus():
            require_gpu(gpus[0])
        else:
            obstacles.append("there is no GPU")
    except Error as error:
        obstacles.append(str(error))
    with redirect_stdout(sys.stderr):
        obstacles += filter(None, [_why_filtered(), names.why_unusable()])
    return {"version": version, "is_switched_on": is_on, "obstacles": obstacles}


def _why_filtered() -> str | None:
    allowed = [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")]
    is_filtered = any(allowed) and "sgl_prebuilt" not in allowed
    return "SGLANG_PLUGINS does not list sgl_prebuilt" if is_filtered else None


def describe(verdict: Verdict) -> str:
    if verdict["obstacles"]:
        return (
            f"{verdict['version']}: the plugin would not apply: {'; '.join(verdict['obstacles'])}"
        )
    when = "applies" if verdict["is_switched_on"] else f"is off; with {SWITCH}=1 it would apply"
    return f"{verdict['version']}: the plugin {when} to the models and options that it supports"
