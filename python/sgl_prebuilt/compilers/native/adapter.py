"""Leads a program to the stand-in toolkit."""

import os
import sys
from pathlib import Path

from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.capture import events
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.libraries import ENGINES
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.native import (
    children,
    questions,
    relay,
    steering,
    surroundings,
    toolkit,
)
from sgl_prebuilt.recording.modules import answers
from sgl_prebuilt.recording.modules.names import KIND

#: The kind of artifact that holds only the compilers' answers.
_TOOLKIT = "toolkit"


def _variables() -> dict[str, str]:
    context, folder = broker.context, Path(broker.context.folder)
    if " " in context.folder:  # their own errors do not show the cause
        events.warn(
            f"the builds of libraries such as tvm-ffi fail in {folder.parent}, because of the "
            "space. Set TMPDIR to another folder."
        )
    # `record` stands in only for what is here, so that a program finds what it would alone.
    kinds = (KIND, _TOOLKIT) if context.serving else ()
    shipped = [found for kind in kinds for found in broker.shelves.of_kind(kind)]
    known = questions.recorded(surroundings.most_alike_first(shipped, context.program))
    were_set, nvcc = surroundings.recorded(shipped)
    real = toolkit.RealTools.of_this_machine()
    if nvcc and "nvcc" in known:
        real = real.or_else(nvcc)
    needed = context.to_environment()
    return toolkit.install(folder / toolkit.FOLDER, real, known, were_set, needed)


def _started() -> None:
    if broker.context.folder:
        os.environ[toolkit.PYTHON] = sys.executable  # the Python whose packages count
        steering.lead_this_process()
    if relay.is_needed():
        relay.listen(broker.context.events)
    for engine in ENGINES if broker.recording and not broker.context.serving else ():
        after_import(engine, _keep_answers)


def _keep_answers() -> None:
    """So that an engine finds its compilers again, even if it has built no module with them."""
    try:
        broker.folder(_TOOLKIT).mkdir()
    except OSError:  # another process has done it
        return
    programs = toolkit.RealTools.of_this_machine().by_role()
    if given := questions.ask(programs, toolkit.environment_for_real_tools()):
        files = {answers.FILE: answers.to_bytes(given)}
        files[surroundings.FILE] = surroundings.to_bytes([], broker.context.program)
        facts = {"the answers": opaque(files[answers.FILE])}
        broker.keep(Request(_TOOLKIT, "compilers", "this machine", facts).made(files), _TOOLKIT)


ADAPTER = Adapter(
    Request(KIND, "native modules"),
    lambda: [*children.PATCHES, *relay.PATCHES],
    variables=_variables,
    started=_started,
)
