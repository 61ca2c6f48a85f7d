"""Starts recording or serving `@triton.jit` kernels, once a process has imported Triton."""

import sys
from functools import partial

from sgl_prebuilt.recording.compilers import once_imported
from sgl_prebuilt.recording.context import Context
from sgl_prebuilt.recording.triton.section import require_supported


def prepare(context: Context) -> dict[str, str]:
    return {}


def start(context: Context) -> None:
    once_imported("triton", partial(_start, context))


def _start(context: Context) -> None:
    require_supported(sys.modules["triton"].__version__)  # an older one fails the next imports
    if context.serving:
        from sgl_prebuilt.recording.triton import playback

        playback.serve(context.packs, context.policy, context.journal)
    elif context.journal:
        from sgl_prebuilt.recording.triton import recorder

        recorder.start(context.journal)
