"""Switches recording or playback on, in this process or in those that a command starts."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.import_hook import after_import
from sgl_prebuilt.errors import Error, PackError
from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.compilers import Hooks, all_hooks
from sgl_prebuilt.recording.journal import Journal
from sgl_prebuilt.recording.lockfile import ENTRY_POINTS
from sgl_prebuilt.recording.misses import Policy, forbid_compilers

_VARIABLE = "SGL_PREBUILT_STARTUP"
_STARTUP = Path(__file__).with_name("startup")


def use_recorded_kernels(
    *packs: str | os.PathLike[str],
    strict: bool = False,
    exact: bool = False,
    allow: Sequence[str] = (),
) -> None:
    """Serves this process's Triton launches from recorded packs.

    `packs` are wheels or their installed folders; the default is every installed recording. A
    launch that none can serve goes to Triton's JIT with a warning. If `strict`, it raises
    UnsupportedError, as does any other compilation, except for the kernels named in `allow`. If
    `exact`, general variants are not used. Call this before or after importing Triton.
    """
    if isinstance(allow, str):
        raise TypeError(f"allow must be a list of names, such as [{allow!r}]")
    opened, policy = find_packs([Path(pack) for pack in packs]), Policy(strict, tuple(allow), exact)
    if strict:
        forbid_compilers(policy)
    for hooks in all_hooks():
        after_import(hooks.MODULE, partial(hooks.serve, opened, policy, None))


def find_packs(paths: list[Path]) -> list[Pack]:
    paths = paths or [
        Path(str(entry.dist.locate_file(entry.module)))
        for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)
        if entry.dist
    ]
    if not paths:
        raise PackError(
            "no wheel of recorded kernels is installed: `sgl-prebuilt build kernels.lock` makes "
            "one. Install it, or name it with --pack."
        )
    return [open_pack(path) for path in paths]


def environment(**settings: Any) -> dict[str, str]:
    """This environment, but each Python started in it calls `start_from_environment`."""
    path = [str(_STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, _VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}


def start_from_environment() -> None:
    if settings := json.loads(os.environ.get(_VARIABLE, "{}")):
        policy = Policy(**settings.get("policy", {}))
        if policy.strict:
            forbid_compilers(policy)
        for hooks in all_hooks():
            after_import(hooks.MODULE, partial(_start, hooks, settings, policy))


def _start(hooks: Hooks, settings: dict[str, Any], policy: Policy) -> None:
    journal = Journal(*map(Path, settings["journal"])) if "journal" in settings else None
    try:
        if "packs" in settings:
            hooks.serve(find_packs(list(map(Path, settings["packs"]))), policy, journal)
        elif journal:
            hooks.record(journal)
    except Error as error:
        # Not an exception: programs take one from `import triton` to mean that it is absent.
        sys.exit(f"sgl-prebuilt: error: {error}")
