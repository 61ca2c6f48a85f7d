"""The adapter for torch.compile's graphs, their tunings, and what else Inductor times."""

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.patches import Patch
from sgl_prebuilt.compilers.inductor.state import SUBJECT, TESTED


def _patches() -> list[Patch]:
    from sgl_prebuilt.compilers.inductor import (
        cpp,
        decisions,
        eager,
        entries,
        graphs,
        keys,
        libdevice,
        tunings,
    )

    parts = keys, entries, graphs, eager, libdevice, tunings, decisions, cpp
    return [patch for part in parts for patch in part.PATCHES]


ADAPTER = Adapter(SUBJECT, _patches, TESTED, Patch("torch._inductor.compile_fx", "compile_fx"))
