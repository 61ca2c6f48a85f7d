"""Switches capture on: gives the broker its context, and the run its folder and variables."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.folders import is_noexec
from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.capture import adapters, caches, events, folders, nesting
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.context import Context
from sgl_prebuilt.capture.libraries import ADAPTERS, EARLY_ADAPTERS, HOST_COMPILERS
from sgl_prebuilt.capture.shelves import checked_packs, installed_packs
from sgl_prebuilt.capture.variables import list_own_files
from sgl_prebuilt.errors import Error, RecordingError
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.sections import TITLES

#: The variables that this process has set, and what each was before.
adopted: dict[str, str] = {}
replaced: dict[str, str | None] = {}
_activating = threading.RLock()


def use_recorded_kernels(
    *packs: str | os.PathLike[str],
    strict: bool = False,
    exact: bool = False,
    allow: Sequence[str] = (),
) -> None:
    """Serves what this process and its children would compile from recorded packs.

    `packs` are wheels or their installed folders; the default is every installed recording. What
    none can serve is compiled, with a warning. If `strict`, it raises UnsupportedError instead,
    except for the kernels and modules named in `allow`. If `exact`, general variants are not used.
    Triton may be imported before or after this call. Import other libraries that compile after it.
    """
    if isinstance(allow, str):
        raise TypeError(f"allow must be a list of names, such as [{allow!r}]")
    paths = checked_packs([Path(pack) for pack in packs])
    with _activating:
        outer = Context.inherited() or Context()
        paths += installed_packs() if outer.installed else []
        context = Context(packs=paths, strict=strict, allow=allow, exact=exact).within(outer)
        broker.is_on = True
        _adopt(prepare(context))
    _start_adapters()


def activate(in_stand_in: bool = False) -> None:
    """With the context that the environment gives, if it gives one. It never raises."""
    with _activating:
        if broker.is_on or not (context := Context.inherited()):
            return
        broker.is_on = True
        list_own_files()  # a stand-in has not booted, and reads a module's sources
        found = installed_packs() if context.installed and not in_stand_in else []
        if new := [path for path in found if path not in context.packs]:
            context = replace(context, packs=[*new, *context.packs], folder="")
        try:
            _adopt(prepare(context))
        except (Error, OSError) as error:
            broker.configure(replace(context, folder=""))
            events.warn(f"only @triton.jit kernels can be served: {error}")
    if not in_stand_in:
        os.environ.pop(nesting.VARIABLE, None)  # a worker may outlive what started it
        _start_adapters()


def prepare(context: Context, command: Sequence[str] = ()) -> dict[str, str]:
    """Configures the broker, and returns the variables that a process needs for this context.

    It makes a folder, unless the context has one that this user can use, or needs none.
    """
    if folders.is_ours(context.folder):
        broker.configure(context)
        return {}
    program = context.program or program_signs(command or sys.orig_argv)
    chosen = ((name, os.environ.get(name, "").split()) for name in HOST_COMPILERS)
    named = {name for name, words in chosen if words and folders.is_real(words[0])}
    context = replace(context, named_compilers=sorted(named.union(context.named_compilers)))
    broker.configure(context := replace(context, folder="", program=program))
    packs = broker.shelves.packs
    has_artifacts = any(pack.manifest.artifacts for pack in packs)
    if not (has_artifacts or context.journal or context.strict or context.counted):
        return context.to_environment()
    archives = [p for p in packs if p.manifest.artifacts and not isinstance(p.root, Path)]
    try:
        folder = folders.make(holds_code=bool(archives) or context.may_compile)
    except RecordingError as error:
        if has_artifacts or context.journal:
            raise
        events.warn(f"misses are not counted, and native compilers are not seen: {error}")
        return replace(context, counted=False).to_environment()
    atexit.register(folders.leave, folder)
    if archives and is_noexec(Path(folder)):
        raise RecordingError(
            f"{archives[0]} cannot be loaded from {Path(folder).parent}, which is mounted noexec. "
            "Install the wheel with pip, and leave out --pack."
        )
    is_reachable = context.events and os.access(context.events, os.W_OK)
    log = context.events if is_reachable else folders.make_events_file(folder)
    counted = context.counted and (bool(is_reachable) or not context.events)
    broker.configure(context := replace(context, folder=folder, events=log, counted=counted))
    variables = context.to_environment()
    for name in EARLY_ADAPTERS:
        variables |= adapters.adapter_named(name).variables()
    return variables | caches.variables()


def program_signs(command: Sequence[str]) -> list[str]:
    """Tells one command from another. The digests are too short to give an argument away."""
    return sorted({digest(os.fsencode(Path(word).name))[:3] for word in command[1:]})


def _adopt(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        replaced.setdefault(name, os.environ.get(name))
        os.environ[name] = adopted[name] = value


def _start_adapters() -> None:
    import subprocess  # noqa: F401 (whose adapter also serves those who call os.system)

    for pack in broker.shelves.packs:
        for kind in sorted(pack.manifest.artifacts.keys() - TITLES.keys()):
            if all(adapters.adapter_named(name).subject.kind != kind for name in ADAPTERS):
                adapters.report_unknown_kind(str(pack), kind)
    for name, module in ADAPTERS.items():
        after_import(module, partial(adapters.start, name))
