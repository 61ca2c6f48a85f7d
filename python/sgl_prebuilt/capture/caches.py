"""Moves the libraries' caches to the run's folder.

A warm one would hide its content from `record`, and might be stale or read-only under `run`.
"""

import os
from contextlib import suppress
from pathlib import Path

from sgl_prebuilt._shared.privacy import home_folder
from sgl_prebuilt.capture import folders
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.libraries import CACHES, OTHER_FOLDERS

_DOWNLOADS = Path(".cache", "flashinfer", "cubins")


def variables() -> dict[str, str]:
    """A program that may still compile keeps each cache that no wheel takes the place of."""
    moved = {name for name in OTHER_FOLDERS if has_no_place(name)}
    for kind, names in CACHES.items():
        moved.update(name for name in names if is_replaced(kind) or has_no_place(name))
    found = {name: str(place_for(name)) for name in sorted(moved)}
    if workspace := found.get("FLASHINFER_WORKSPACE_BASE"):
        _link_downloads(Path(workspace) / _DOWNLOADS)
    if is_replaced("nvrtc"):  # or Humming starts g++ as it is imported, whether it needs it or not
        found["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
    return found


def is_replaced(kind: str) -> bool:
    # With any artifact, the stand-ins change the paths in the libraries' own keys of their modules.
    has_any = kind == "native" and any(pack.manifest.artifacts for pack in broker.shelves.packs)
    return has_any or broker.is_in_use(kind) or not broker.context.may_compile


def has_no_place(variable: str) -> bool:
    """Whether its folder would lie in a home folder that cannot be written."""
    return not users_own(variable) and not os.access(home_folder() or "/", os.W_OK)


def users_own(variable: str) -> str:
    """Its value, unless that was set for another run's folder."""
    value = os.environ.get(variable, "")
    return "" if folders.PREFIX in value else value


def place_for(variable: str) -> Path:
    return broker.cache("libraries") / variable.lower()


def _link_downloads(place: Path) -> None:
    """FlashInfer's cache also holds what it has downloaded. SGLang keeps that under its own."""
    of_sglang = users_own("SGLANG_CACHE_DIR") or f"{home_folder()}/.cache/sglang"
    given = os.environ.get("FLASHINFER_WORKSPACE_BASE")
    bases = [given] if given else [home_folder() or "/", os.path.expanduser(of_sglang)]  # noqa: PTH111
    usual = [Path(base, _DOWNLOADS).absolute() for base in bases]
    present = [folder for folder in usual if os.access(folder, os.R_OK)]
    if len(present) == 1 and os.access(present[0], os.W_OK):  # so that new downloads last too
        place.parent.mkdir(parents=True)
        place.symlink_to(present[0])
        return
    for folder in present:
        for root, _, names in os.walk(folder):
            (inner := place / Path(root).relative_to(folder)).mkdir(parents=True, exist_ok=True)
            for name in (name for name in names if not name.endswith(".lock")):
                with suppress(FileExistsError):
                    (inner / name).symlink_to(Path(root, name))
