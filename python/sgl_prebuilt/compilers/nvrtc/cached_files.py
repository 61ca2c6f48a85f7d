"""Records and serves what native code compiles with NVRTC, through the files of its caches.

Torch's jiterator has a cache of its own. For cuDNN, there is only the driver's.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from sgl_prebuilt._shared.privacy import holds_home
from sgl_prebuilt.capture import caches
from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.misses import Miss, Reason
from sgl_prebuilt.capture.requests import Request
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.recording.artifacts.shipped import Shipped

KIND = "nvrtc"
_OF_TORCH, _OF_THE_DRIVER = "PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH"
_JITERATOR, _DRIVER = "torch's jiterator", "the driver's cache"
_FILE, _PATH, _RELEASE = "entry", "the file", "the driver"
#: Torch names a file after the kernel, the GPU, NVRTC's version and a digest of the source.
_KERNEL = re.compile(r"(\w+)_arch(\d+)\.(\d+)_nvrtc[\d.]+_(sass|ptx)_\d+_[0-9a-f]+")
_ENTRY = re.compile(r"[0-9a-f]/[0-9a-f]/[0-9a-f]+")


def _variables() -> dict[str, str]:
    """The driver's cache stays the user's, unless the wheel has entries for this driver."""
    kernels, entries = _shipped(_JITERATOR), _shipped(_DRIVER)
    is_moved = {
        _OF_TORCH: kernels or broker.recording or broker.context.strict,
        _OF_THE_DRIVER: (entries and not caches.users_own(_OF_THE_DRIVER))
        or not broker.context.serving,
    }
    variables = {}
    for (name, moved), shipped in zip(is_moved.items(), (kernels, entries), strict=True):
        if moved or caches.has_no_place(name):
            (folder := caches.place_for(name)).mkdir(parents=True)
            variables[name] = str(folder)
            for found in shipped:
                (file := folder / found.artifact.inputs[_PATH]).parent.mkdir(
                    parents=True, exist_ok=True
                )
                file.write_bytes(found.read(_FILE))
    return variables


def _finished() -> None:
    """Nothing shows that these compilers run, but for the files that they leave."""
    for path, data in _new_files(_OF_TORCH, _JITERATOR):
        if kernel := _KERNEL.fullmatch(path):
            gpus = [10 * int(kernel[2]) + int(kernel[3])]
            named = KIND, kernel[1], _JITERATOR, {_PATH: path}
            request = Request(
                *named, aliases=["nvrtc"], gpus=gpus, nature=f"a kernel of {_JITERATOR}"
            )
            with suppress(UnsupportedError, RuntimeWarning):
                broker.miss(request, Miss(Reason.NOT_RECORDED))
            broker.keep(request.made({_FILE: data}), KIND)
    for path, data in _new_files(_OF_THE_DRIVER, _DRIVER) if broker.recording else ():
        if _ENTRY.fullmatch(path) and not holds_home(data):
            request = Request(
                KIND, "compiled by NVRTC or the driver", _DRIVER, {_PATH: path, _RELEASE: _driver()}
            )
            broker.keep(request.made({_FILE: data}), KIND)


def _shipped(origin: str) -> list[Shipped]:
    def is_usable(facts: dict[str, str]) -> bool:
        is_plain = _KERNEL.fullmatch(facts[_PATH]) or _ENTRY.fullmatch(facts[_PATH])
        return bool(is_plain) and (_RELEASE not in facts or facts[_RELEASE] == _driver())

    ours = (found for found in broker.shelves.of_kind(KIND) if found.artifact.origin == origin)
    return [found for found in ours if is_usable(found.artifact.inputs)]


def _new_files(variable: str, origin: str) -> Iterator[tuple[str, bytes]]:
    folder, old = caches.place_for(variable), {f.artifact.inputs[_PATH] for f in _shipped(origin)}
    for file in sorted(folder.rglob("*")):
        if (path := str(file.relative_to(folder))) not in old and file.is_file():
            yield path, file.read_bytes()


@cache
def _driver() -> str:
    """Its version, without starting it."""
    with suppress(OSError):
        text = Path("/proc/driver/nvidia/version").read_text()
        return next(iter(re.findall(r"\b\d{3}\.[\d.]+", text)), "")
    return ""


ADAPTER = Adapter(Request(KIND, "nvrtc"), list, variables=_variables, finished=_finished)
