"""The source files that a trace has read, as `verify` compares them. It imports none of them."""

import codecs
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from sgl_prebuilt.pack.artifacts import Artifact, listed
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.sections import Finding

#: Among an artifact's files: `capture.reads.Reads` as JSON.
FILE = "reads.json"


def source_digest(file: Path) -> str:
    """The same however an editor or git has saved it."""
    text = file.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return f"#{digest(text)[:24]}"


class Sources:
    """Reads each file once, however many traces ran it."""

    def __init__(self, folder: Path) -> None:
        """The program's own files are looked for from `folder`."""
        from sgl_prebuilt.recording.kernels.scopes import Modules  # slow, and serving needs none

        self._folder, self._modules = folder, Modules()
        self._digest = cache(self._digest_now)

    def check(self, artifact: Artifact, read: Callable[[str], bytes]) -> Finding:
        fields = json.loads(read(FILE))
        subject, places = f"the traced source of {artifact.name}", fields["places"]
        changed, lost = set[str](), set[str]()
        for module, recorded in fields["files"].items():
            now = self._digest(module, place := places.get(module, ""))
            if recorded and now != recorded:
                (changed if now else lost).add(Path(place).name or module)
        if changed:
            verb = "differs" if len(changed) == 1 else "differ"
            return Finding(subject, "changed", f"{listed(changed)} {verb}")
        if lost:
            return Finding(subject, "unchecked", f"{listed(lost)} cannot be found")
        return Finding(subject, "unchanged")

    def _digest_now(self, module: str, place: str) -> str:
        from sgl_prebuilt.recording.kernels.locations import find_source

        file = find_source(self._modules, module, place, self._folder)
        return source_digest(file) if file else ""
