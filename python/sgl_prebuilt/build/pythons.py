"""Which Pythons can build. The wheel runs on more of them than Triton is published for.

This file is also run on its own, by Pythons too old for the package, so it keeps to their syntax.
"""

import sys

OLDEST = 10
#: The oldest and newest Python 3.x for which PyPI has each release of Triton.
_TRITON_WHEELS = {"3.6": (10, 14), "3.7": (10, 14), "3.8": (10, 14), "3.9": (11, 15)}
_SUGGESTED = 12


def why_unfit(triton: str) -> "str | None":
    """Why this Python cannot build with that Triton. For a release not listed, pip will say."""
    minor = sys.version_info[1]
    wheels = _TRITON_WHEELS.get(triton.rpartition(".")[0])
    oldest, newest = wheels or (OLDEST, max(minor, _SUGGESTED))
    if oldest <= minor <= newest:
        return None
    needs = f"3.{oldest} to 3.{newest}" if wheels else f"3.{oldest} or newer"
    return (
        f"Python 3.{minor} cannot build with Triton {triton}, which needs Python {needs}. "
        f"Build with one of those, such as python3.{_SUGGESTED}; the wheel that it makes runs on "
        f"every Python from 3.{OLDEST}."
    )
