"""Finds the wheels of recordings that are installed for this Python."""

import os
import sys
from contextlib import suppress
from pathlib import Path

#: The entry point group in which an installed wheel says that it holds recorded kernels.
ENTRY_POINTS = "sgl_prebuilt.recordings"


def installed_recordings() -> list[Path]:
    """`importlib.metadata` would add 20 ms to each process, and `build` wrote these files."""
    found: dict[str, Path] = {}
    for folder in sys.path:
        with suppress(OSError):
            for name in sorted(os.listdir(folder or ".")):  # noqa: PTH208 (pathlib is slower)
                if name.endswith(".dist-info") and (package := _package(folder, name)):
                    found.setdefault(package, Path(folder, package))
    return sorted(found.values())


def _package(folder: str, metadata: str) -> str:
    with suppress(OSError):
        words = Path(folder, metadata, "entry_points.txt").read_bytes().split()
        if words[:1] == [f"[{ENTRY_POINTS}]".encode()]:
            return os.fsdecode(words[-1])
    return ""
