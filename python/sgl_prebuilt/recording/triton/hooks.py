"""Starts recording or serving in a process that has imported Triton."""

import sys
from typing import TYPE_CHECKING

from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.misses import Policy
from sgl_prebuilt.recording.triton.section import require_supported

if TYPE_CHECKING:
    from sgl_prebuilt.recording.journal import Journal

MODULE = "triton"


def record(journal: "Journal") -> None:
    require_supported(sys.modules[MODULE].__version__)  # an older one fails the next import
    from sgl_prebuilt.recording.triton import recorder

    recorder.start(journal)


def serve(packs: list[Pack], policy: Policy, journal: "Journal | None") -> None:
    require_supported(sys.modules[MODULE].__version__)
    from sgl_prebuilt.recording.triton import playback

    playback.serve(packs, policy, journal)
