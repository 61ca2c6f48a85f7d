"""Remembers the digests of torch's and Triton's files, hundreds of megabytes, for a graph's key.

They are looked up by the digests that the installer wrote into RECORD. A file is as it was
installed if it has the listed size and is older than that list. A newer one is read.
"""

import base64
import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from sgl_prebuilt.capture.adapters import Adapter
from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.patches import Patch
from sgl_prebuilt.capture.requests import Request, version_of
from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.inductor.state import KIND, ORIGIN, SUBJECT, is_in_use

_FILE = "digest"
#: The endings of the files that either digest covers.
_HASHED = ".py", "/libtriton.so", "/script.ld", "/interface.cpp"
#: Triton's, once something has asked for it.
_computed: dict[str, bytes] = {}


@cache
def recall_torch() -> None:
    """Before Inductor makes its first key."""
    torch_key = sys.modules["torch._inductor.codecache"].torch_key
    if (known := _recalled("torch")) is not None:
        with suppress(AssertionError, RuntimeError):  # it has been computed already
            torch_key.set(known)


def keep(graph: str) -> None:
    """As parts of the graph with this key."""
    digests = {"torch": sys.modules["torch._inductor.codecache"].torch_key(), **_computed}
    for package, digest in digests.items():
        if request := _request(package):
            broker.keep(request.made({_FILE: digest}), KIND, [graph])


def _recalled(package: str) -> bytes | None:
    is_known = broker.context.serving and broker.shelves.named(KIND, _name(package))
    found = broker.find(request) if is_known and (request := _request(package)) else []
    return found[0].read(_FILE) if found else None


def _name(package: str) -> str:
    return f"the digest of {package}"


@cache
def _request(package: str) -> Request | None:
    """None if the package is not as an installer has left it."""
    site, version = Path(str(sys.modules[package].__file__)).parent.parent, version_of(package)
    with suppress(OSError, ValueError):
        record = site / f"{package}-{version}.dist-info" / "RECORD"
        installed_at, lines = record.stat().st_mtime_ns, record.read_text().splitlines()
        rows = sorted(line.rsplit(",", 2) for line in lines if line.startswith(f"{package}/"))
        rows = [row for row in rows if row[0].endswith(_HASHED)]
        if rows and all(
            _is_intact(f"{site}/{n}", sha, int(size), installed_at) for n, sha, size in rows
        ):
            facts = {"its files": opaque(repr(rows))}
            return Request(KIND, _name(package), ORIGIN, facts, {package: version})
    return None


def _is_intact(path: str, listed: str, size: int, installed_at: int) -> bool:
    status = os.stat(path)  # noqa: PTH116 (there are thousands)
    if status.st_size != size or status.st_mtime_ns < installed_at:
        return status.st_size == size
    sha256 = base64.urlsafe_b64encode(hashlib.sha256(Path(path).read_bytes()).digest())
    return listed == f"sha256={sha256.decode().rstrip('=')}"


def _recalling(original: Callable[[], str]) -> Callable[[], str]:
    @cache
    def recalled() -> str:
        known = _computed["triton"] = _recalled("triton") or original().encode()
        return known.decode()

    return lambda: recalled()


_PATCHES = [Patch("triton.runtime.cache", "triton_key", _recalling, optional=True, when=is_in_use)]
ADAPTER = Adapter(SUBJECT, lambda: _PATCHES)
