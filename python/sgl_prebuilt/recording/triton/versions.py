"""The releases of Triton whose programs can be recorded and served."""

import re
import warnings

from sgl_prebuilt.errors import RecordingError

OLDEST, NEWEST = (3, 6), (3, 9)


def require_recordable(version: str) -> None:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    supported = "recordings need Triton {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise RecordingError(
            f"{supported}, and this is Triton {version}. Upgrade torch to 2.10 or later, which "
            "brings a newer one"
        )
    if release > NEWEST:
        warnings.warn(f"sgl-prebuilt: {supported}; Triton {version} is untested", stacklevel=1)
