"""The user's cache folder."""

import os
from pathlib import Path

from sgl_prebuilt._shared.settings import setting


def cache_root() -> Path:
    if chosen := setting("SGL_PREBUILT_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sgl-prebuilt"


def is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)
