"""Records and serves the cubins and headers that FlashInfer downloads.

FlashInfer publishes the same files in its package flashinfer-cubin, under the Apache licence.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.capture import nesting
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.patches import Patch, around
from sgl_prebuilt.capture.requests import Request, version_of
from sgl_prebuilt.pack.manifest import digest

KIND, _ORIGIN, _MODULE = "flashinfer", "FlashInfer", "flashinfer.jit.cubin_loader"
_FILE = "download"
_WOULD_DOWNLOAD = Miss(Reason.NOT_RECORDED, lead="is in no pack, and would be downloaded")


def _get(
    original: Callable[..., bytes], file_name: str, sha256: str, *args: Any, **kw: Any
) -> bytes:
    path, request = _folder() / file_name, _request(file_name)
    for found in broker.find(request):
        if digest(data := found.read(_FILE)) == sha256:
            _put(path, data)
            broker.hit(request, found)
            return data
    if not path.exists():  # FLASHINFER_NO_DOWNLOAD would hide the miss behind another error
        broker.miss(request, _WOULD_DOWNLOAD)
    with broker.compiling(request):
        data = original(file_name, sha256, *args, **kw)
    if data and broker.recording and "flashinfer_cubin" not in _folder().parts:
        for file in (path, path.with_name("checksums.txt")):  # which it reads without asking
            with suppress(OSError):
                _keep(file)
    return data


def _download(
    original: Callable[..., bool], source: str, destination: Any, *args: Any, **kw: Any
) -> bool:
    """For a file whose digest FlashInfer does not know, such as its list of digests."""
    if not (path := Path(destination)).is_relative_to(_folder()) or nesting.current():
        return original(source, destination, *args, **kw)
    request = _request(str(path.relative_to(_folder())))
    if broker.look_up(
        request,
        lambda found: _put(path, found.read(_FILE)) or None,
        explain=lambda: _WOULD_DOWNLOAD,
    ):
        return True
    if (is_done := original(source, destination, *args, **kw)) and broker.recording:
        _keep(path)
    return is_done


def _put(path: Path, data: bytes) -> bool:
    """A header is read from there by nvcc."""
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_shared(path, data, path.parent)
        return True
    return False


def _keep(file: Path) -> None:
    request = _request(str(file.relative_to(_folder())))
    broker.keep(request.made({_FILE: file.read_bytes()}), KIND)


def _folder() -> Path:
    return Path(sys.modules[_MODULE].FLASHINFER_CUBIN_DIR)


def _request(name: str) -> Request:
    """The first folder in a name is a commit, so a name always stands for the same content."""
    packages = {"flashinfer-python": version_of("flashinfer-python", "flashinfer")}
    named = KIND, Path(name).name, _ORIGIN, {"the download": name}, packages, ["flashinfer"]
    return Request(*named, nature="a file of FlashInfer")


ADAPTER = Adapter(
    Request(KIND, "FlashInfer's downloads", _ORIGIN, aliases=["flashinfer"]),
    lambda: [
        Patch(_MODULE, "get_artifact", around(_get), ["file_name", "sha256"]),
        Patch(_MODULE, "download_file", around(_download), ["source", "destination"]),
        Patch(_MODULE, "FLASHINFER_CUBIN_DIR"),
    ],
    entrance=Patch(_MODULE, "download_file"),
)
