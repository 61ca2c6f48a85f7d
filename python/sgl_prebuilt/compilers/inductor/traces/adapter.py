"""The adapter for Dynamo's traces. If it does not fit, graphs are still served."""

from contextlib import suppress

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.patches import Patch
from sgl_prebuilt.compilers.inductor.state import SUBJECT


def _patches() -> list[Patch]:
    with suppress(ImportError):
        from sgl_prebuilt.compilers.inductor.traces import finding, unguarded, watching

        patches = [*finding.PATCHES, *watching.PATCHES, *unguarded.PATCHES]
        return [] if any(patch.lack() for patch in patches) else patches
    return []


ADAPTER = Adapter(SUBJECT, _patches)
