"""The oldest manylinux platform whose system libraries have the symbol versions that code uses."""

import re
from collections.abc import Iterable

#: Platforms go by the minor version of their glibc. No wheel is tagged for one older than this.
OLDEST = 28
_PLATFORMS = (28, 31, 34, 35, 36, 37, 38, 39, 40, 41)
#: The newest version of each family that a platform has. The tests compare these with auditwheel.
_NEWEST = {
    "GLIBCXX": {28: "3.4.24", 31: "3.4.28", 34: "3.4.29", 35: "3.4.30", 39: "3.4.33"},
    "CXXABI": {28: "1.3.11", 31: "1.3.12", 34: "1.3.13", 39: "1.3.15"},
    "LIBATOMIC": {28: "1.2"},
    "ZLIB": {28: "1.2.9", 37: "1.2.12"},
}
_NEWEST_GCC = {
    "x86_64": {28: "7.0.0", 35: "12.0.0", 39: "14.0.0"},
    "aarch64": {28: "7.0.0", 34: "11.0", 39: "14.0.0"},
}
_UNNUMBERED = {"CXXABI_TM_1": 28, "CXXABI_FLOAT128": 28, "GLIBC_ABI_DT_RELR": 36}


def is_system_version(version: str) -> bool:
    """Whether the policies limit it, as they do GLIBCXX_3.4.32."""
    return version.partition("_")[0] in {"GLIBC", "GCC", *_NEWEST}


def first_platform(version: str, cpu: str) -> int | None:
    """None if no known platform has this symbol version."""
    family, _, number = version.partition("_")
    if not (wanted := _numbers(number)):
        return _UNNUMBERED.get(version)
    if family == "GLIBC":
        if wanted[0] != 2 or len(wanted) < 2:
            return None
        return next((minor for minor in _PLATFORMS if minor >= wanted[1]), wanted[1])
    newest = _NEWEST_GCC[cpu] if family == "GCC" else _NEWEST[family]
    return next((minor for minor, limit in newest.items() if wanted <= _numbers(limit)), None)


def newest_of_each_family(versions: Iterable[str]) -> list[str]:
    newest = {}
    for version in sorted(versions, key=lambda each: _numbers(each.partition("_")[2])):
        family, _, number = version.partition("_")
        newest[family if _numbers(number) else version] = version
    return sorted(newest.values())


def _numbers(text: str) -> tuple[int, ...]:
    numbered = re.fullmatch(r"\d{1,9}(\.\d{1,9})*", text, re.ASCII)
    return tuple(map(int, text.split("."))) if numbered else ()
