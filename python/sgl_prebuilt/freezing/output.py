"""The folder that `freeze` writes. Only what it has written itself is ever replaced or removed."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from sgl_prebuilt._shared.publishing import write_whole
from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.freezing.dockerfile import APP, WHEEL
from sgl_prebuilt.freezing.requirements import PACKAGES
from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.recording.artifacts.traced import source_digest

FORMAT = 1
_LIST = "freeze.json"
_OURS = "Dockerfile", ".dockerignore", "requirements.txt", WHEEL, f"{APP}/**/*", f"{PACKAGES}/*"


class Output:
    def __init__(self, folder: Path) -> None:
        """Refuses a folder in which a file of the user's would be in the way."""
        self.folder, self.recording = folder, folder / "kernels.lock"
        self._digests: dict[str, str] = {}
        #: A digest of all that the wheel was built from.
        self._built_from = ""
        if (listing := folder / _LIST).exists():
            self._read(listing)
            return
        present = (file for pattern in _OURS for file in folder.glob(pattern) if file.is_file())
        if other := next(present, None):
            raise RecordingError(
                f"{other} was not written by `freeze`, or {_LIST} is gone. Move it, or give -o a "
                "folder of its own"
            )

    def wheel_for(self, inputs: str) -> Path | None:
        """The last one, if it is still there and was built from these."""
        wheels = self.folder.glob(WHEEL) if inputs == self._built_from else ()
        return next((wheel for wheel in wheels if self._is_as_written(wheel.name)), None)

    def publish(self, staging: Path, built_from: str) -> list[Path]:
        """Takes the files in `staging`. Returns those that were put beside an edited one."""
        files = (file for file in sorted(staging.rglob("*")) if file.is_file())
        new = {file.relative_to(staging).as_posix(): source_digest(file) for file in files}
        beside, stale = (
            [],
            [name for name in self._digests.keys() - new if self._is_as_written(name)],
        )
        for name, digest in new.items():
            (target := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if target.exists() and source_digest(target) == digest:
                continue
            if target.exists() and not self._is_as_written(name):
                target = self._place_beside(name)
                if digest == self._digests.get(name) and not target.exists():
                    continue  # nothing new to merge into it
                beside.append(target)
            shutil.move(staging / name, target)
        for name in stale:
            (self.folder / name).unlink()
        fields = {"format": FORMAT, "built_from": built_from, "files": new}
        write_whole(self.folder / _LIST, json.dumps(fields, indent=1).encode() + b"\n")
        return beside

    def _place_beside(self, name: str) -> Path:
        """The user may have begun to merge in an earlier one."""
        path = self.folder / f"{name}.new"
        while path.exists() and source_digest(path) != self._digests.get(name):
            path = path.with_name(f"{path.name}.new")
        return path

    def _is_as_written(self, name: str) -> bool:
        with suppress(OSError):
            return source_digest(self.folder / name) == self._digests.get(name)
        return False

    def _read(self, listing: Path) -> None:
        try:
            if (fields := json.loads(listing.read_bytes()))["format"] > FORMAT:
                raise RecordingError(f"a later release wrote {listing}: upgrade sgl-prebuilt")
            self._built_from = fields["built_from"]
            self._digests = {n: text for n, text in fields["files"].items() if is_plain_path(n)}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RecordingError(
                f"{listing} is damaged ({error!r:.100}). Keep kernels.lock, and delete the rest"
            ) from None
