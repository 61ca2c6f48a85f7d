"""Shortcuts for the libraries that keep CuTe DSL's kernels as object files, and so skip tracing."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.capture import shortcuts
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.requests import Request, version_of
from sgl_prebuilt.capture.values import is_idle, opaque
from sgl_prebuilt.capture.watching import Watch
from sgl_prebuilt.compilers.cute.release import KIND, flavour, is_private, packages

_FILE = "kernel.o"


class CachedObject:
    """A kernel that a library looks for in its cache, which is empty at the start of a run."""

    def __init__(self, name: str, library: str, distribution: tuple[str, str], key: str) -> None:
        """`distribution` is the library's, with its module. `key` is the library's own."""
        import cutlass  # noqa: F401 (which FlashInfer imports only when it has to)

        settings = (
            n for n in os.environ if n.startswith(("CUTE_DSL", "CUTLASS")) and not is_idle(n)
        )
        facts = {f"the variable {name}": opaque(os.environ[name]) for name in settings}
        facts |= {"the library's key": opaque(key), "the GPU": _gpu(), **flavour()}
        versions = packages() | {distribution[0]: version_of(*distribution)}
        with suppress(KeyError):
            versions["apache-tvm-ffi"] = version_of("apache-tvm-ffi", "tvm_ffi")
        self._request = Request(KIND, name[:80], library, facts, versions)
        self._watch: Watch | None = None
        #: A place for it in the run's folder.
        self.own_path = broker.cache(KIND) / f"{self._request.key}.o"

    def put_at(self, path: Path) -> bool:
        """Returns whether a pack has it."""
        if found := shortcuts.find(self._request):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_shared(path, found.read(_FILE), path.parent)
            broker.hit(self._request, found)
        return bool(found)

    def start_tracing(self, *running: FrameType) -> None:
        self._watch = Watch(*running) if broker.recording else None

    def stop_tracing(self, path: Path | None) -> None:
        """`path` is that of the object file, if the library has written one."""
        if self._watch:
            read, self._watch = self._watch.stop(), None
            with suppress(OSError):
                if read and path and not is_private(data := path.read_bytes()):
                    shortcuts.keep(self._request, {_FILE: data}, read)


def _gpu() -> str:
    """A library may choose a kernel's tiles by the number of multiprocessors."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not cuda or not cuda.is_available():
        return "none"
    gpu = cuda.get_device_properties(cuda.current_device())
    return f"{gpu.name} with {gpu.multi_processor_count} SMs"
