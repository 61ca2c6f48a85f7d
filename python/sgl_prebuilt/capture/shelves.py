"""The packs that a process is served from, and their artifacts by kind and key."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from sgl_prebuilt.capture import events, folders
from sgl_prebuilt.capture.context import Context
from sgl_prebuilt.errors import Error, PackError
from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.artifacts.keys import key_of_stored
from sgl_prebuilt.recording.artifacts.shipped import Shipped

#: Opening a wheel reads all of it.
opened = cache(open_pack)


class Shelves:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_key = cache(self._index)
        self.of_kind = cache(self._of_kind)

    @cached_property
    def packs(self) -> list[Pack]:
        """One that cannot be opened is left out, so that what it holds becomes a miss."""
        found = []
        for path in self._context.packs:
            try:
                found.append(self._open(Path(path)))
            except (Error, OSError) as error:
                events.warn(f"{path} is not served: {error}")
        return found + list(self._recorded_so_far())

    def has(self, kind: str) -> bool:
        return any(kind in pack.manifest.artifacts for pack in self.packs)

    def with_key(self, kind: str, key: str) -> list[Shipped]:
        return self._by_key(kind).get(key, [])

    def named(self, kind: str, name: str) -> list[Shipped]:
        return [found for found in self.of_kind(kind) if found.artifact.name == name]

    def _of_kind(self, kind: str) -> list[Shipped]:
        shipped = (Shipped(pack, found) for pack in self.packs for found in pack.artifacts(kind))
        return [found for found in shipped if found.artifact.cpu in ("", os.uname().machine)]

    def _index(self, kind: str) -> dict[str, list[Shipped]]:
        index = defaultdict(list)
        for found in self.of_kind(kind):
            index[key_of_stored(kind, found.artifact)].append(found)
        return index

    def _open(self, path: Path) -> Pack:
        """A loader cannot open a file in an archive, so a wheel with artifacts is unpacked."""
        if path.suffix != ".whl" or not self._context.folder:
            return opened(path)
        name = digest(bytes(path))[:16]
        if not self._place(name).exists() and not opened(path).manifest.artifacts:
            return opened(path)
        from sgl_prebuilt.recording.artifacts.unpacking import unpack_wheel

        return self._unpacked(name, lambda folder: unpack_wheel(opened(path), folder))

    def _recorded_so_far(self) -> Iterator[Pack]:
        """Under `record`, so that it compiles only what is new."""
        if self._context.folder and self._context.journal and not self._context.serving:
            from sgl_prebuilt.recording.artifacts.unpacking import unpack_recording
            from sgl_prebuilt.recording.lockfile import read_if_any

            output = Path(self._context.journal[0])
            yield self._unpacked("recording", lambda at: unpack_recording(read_if_any(output), at))

    def _place(self, name: str) -> Path:
        return folders.private(self._context.folder) / "packs" / name

    def _unpacked(self, name: str, unpack: Callable[[Path], Path]) -> Pack:
        if not (place := self._place(name)).exists():
            place.parent.mkdir(exist_ok=True)
            staging = Path(tempfile.mkdtemp(dir=place.parent))
            made = unpack(staging / "unpacked")
            with suppress(OSError):  # another process was quicker
                made.rename(place)
            shutil.rmtree(staging)
        return Pack(place)


def installed_packs() -> list[str]:
    from sgl_prebuilt.recording.installed import installed_recordings

    return [str(path.absolute()) for path in installed_recordings()]


def checked_packs(paths: Sequence[Path]) -> list[str]:
    """Absolute paths. The default is every installed recording. Raises PackError."""
    found = [str(path.absolute()) for path in paths] or installed_packs()
    if not found:
        raise PackError(
            "no wheel of recorded kernels is installed: `sgl-prebuilt build kernels.lock` makes "
            "one. Install it, or name it with --pack."
        )
    for path in found:
        opened(Path(path))
    return list(dict.fromkeys(found))
