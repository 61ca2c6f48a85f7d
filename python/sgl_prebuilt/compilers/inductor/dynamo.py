"""The adapter for Dynamo, which already runs when a program's own backend imports Inductor."""

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch, around, switched_off, unwrapping
from sgl_prebuilt.compilers.inductor.state import SUBJECT, is_in_use

_PATCHES = [
    # Its remote profile of sizes decides what is dynamic.
    Patch("torch._dynamo.pgo", "get_remote_cache", switched_off, when=is_in_use),
    # No further out, where Dynamo looks at the frame above its own.
    Patch(
        "torch._dynamo.convert_frame",
        "_compile",
        around(unwrapping),
        when=lambda: broker.context.strict,
    ),
]
ADAPTER = Adapter(SUBJECT, lambda: _PATCHES)
