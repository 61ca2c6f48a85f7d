"""Reads a pack, checking each file against the digest that leads to it."""

import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.manifest import MANIFEST_FILE, Entry, Manifest, Unit, digest, unit_file

Record = TypeVar("Record")

#: Where a pack lies in its Python package.
PACK_FOLDER = "_pack"


class Pack:
    """A pack's folder, on disk or in a wheel. Opening it reads the manifest alone."""

    def __init__(self, root: Path | zipfile.Path) -> None:
        self.root = root
        self.manifest = self._parse(MANIFEST_FILE, self._read(MANIFEST_FILE), Manifest.from_json)

    def __str__(self) -> str:
        return f"{self.manifest.name} {self.manifest.version}"

    def unit(self, kernel: str, target: str) -> Unit:
        file = unit_file(kernel, target)
        data = self._read_checked(file, self.manifest.kernels[kernel][target])
        return self._parse(file, data, Unit.from_json)

    def units(self) -> Iterator[tuple[str, str, Unit]]:
        """(kernel, target, unit) for everything in the pack."""
        for kernel, targets in self.manifest.kernels.items():
            for target in self.manifest.targets:
                if target not in targets:
                    raise self._damaged(MANIFEST_FILE, f"it has no {kernel} for {target}")
                yield kernel, target, self.unit(kernel, target)

    def cubin(self, entry: Entry) -> bytes:
        return self._read_checked(entry.cubin, entry.sha256)

    def _read(self, file: str) -> bytes:
        if file.startswith("/") or ".." in file.split("/"):
            raise self._damaged(file, "it lies outside the pack")
        try:
            return (self.root / file).read_bytes()
        except (OSError, KeyError) as error:
            raise self._damaged(file, getattr(error, "strerror", "") or "it is missing") from error

    def _read_checked(self, file: str, expected: str) -> bytes:
        data = self._read(file)
        if digest(data) != expected:
            raise self._damaged(file, "its SHA-256 is not the one recorded when it was built")
        return data

    def _parse(self, file: str, data: bytes, build: Callable[[Any], Record]) -> Record:
        try:
            return build(json.loads(data))
        except PackError as error:
            raise PackError(f"cannot use {self.root / file}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged(file, f"it is malformed ({error!r})") from error

    def _damaged(self, file: str, cause: str) -> PackError:
        return PackError(f"damaged pack: {self.root / file}: {cause}. Reinstall its wheel.")


def installed_pack() -> Pack:
    """The pack of this very wheel. The ops' launch plans are written for it and no other."""
    from sgl_prebuilt._version import __version__

    pack = Pack(Path(__file__).parent.parent / PACK_FOLDER)
    if pack.manifest.version != __version__:
        raise PackError(
            f"stale pack: {pack.root} is from {pack}, but the Python code is {__version__}. "
            f"Run: pip install --force-reinstall --no-deps sgl-prebuilt=={__version__}"
        )
    return pack
