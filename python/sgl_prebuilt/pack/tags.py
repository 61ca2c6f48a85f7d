"""The tag and the requirements that a pack's artifacts call for, and whether a wheel has them."""

import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from sgl_prebuilt.pack.artifacts import Artifact, listed
from sgl_prebuilt.pack.manylinux import OLDEST, first_platform
from sgl_prebuilt.pack.needs import Needs, joined
from sgl_prebuilt.pack.wheel_file import canonical_name, public_version

Contents = Sequence[tuple[Artifact, Needs]]

PYTHON = re.compile(r"cp3\d{1,2}t?", re.ASCII)
_PIN = re.compile(r"([\w.-]+) *\(?== *([\w.!-]+)\)?", re.ASCII)


def wheel_tag(contents: Contents) -> str:
    """The widest one that is true. The artifacts must be for one Python and one CPU."""
    platform = joined(needs for _, needs in contents).platform
    python = max((artifact.python for artifact, _ in contents), default="")
    if not python:
        return f"py3-none-{platform}"
    # Installers accept no ABI with the platform "any".
    return f"{python.removesuffix('t')}-{'none' if platform == 'any' else python}-{platform}"


def pin(name: str, version: str) -> str:
    """Without the local version, which no index but its maker's has. Serving checks that part."""
    return f"{canonical_name(name)}=={public_version(version)}"


def pins(artifact: Artifact) -> list[str]:
    return sorted(pin(name, version) for name, version in artifact.packages.items())


def tag_problems(
    where: str, tags: Sequence[str], contents: Contents, ours: bool = True
) -> list[str]:
    """A line for each way in which the tags admit a machine that some artifact cannot run on."""
    causes: dict[str, set[str]] = {}
    # A plain Linux tag promises nothing. Other backends default to it, but we use it only if no
    # manylinux tag is right.
    plain = not ours or any(needs.cpu and not needs.glibc for _, needs in contents)
    for artifact, needs in contents:
        unmet = {cause for tag in tags or [""] for cause in _unmet(tag, artifact, needs, plain)}
        for cause in unmet:
            causes.setdefault(cause, set()).add(artifact.name)
    stated = f"{where} has the tag {', '.join(tags)}" if tags else f"{where} has no tag"
    return [
        f"{stated}, but {need} is needed by {listed(names)}"
        for need, names in sorted(causes.items())
    ]


def requirement_problems(stated: Iterable[str], users: Iterable[tuple[str, str]]) -> list[str]:
    """`stated` are the values of Requires-Dist. `users` has (pin, the name of what needs it)."""
    present = {pin(*found.groups()) for text in stated if (found := _PIN.fullmatch(text.strip()))}
    lacking: dict[str, set[str]] = {}
    for wanted, name in users:
        if wanted not in present:
            lacking.setdefault(wanted, set()).add(name)
    return [
        f"METADATA does not require {wanted}, which is needed by {listed(names)}"
        for wanted, names in sorted(lacking.items())
    ]


def _unmet(tag: str, artifact: Artifact, needs: Needs, plain: bool) -> Iterator[str]:
    parts = [part.split(".") for part in [*tag.split("-"), "", ""][:3]]
    for python, abi, platform in product(*map(set, parts)):
        abis = {artifact.python} if needs.cpu else {artifact.python, "none"}
        if artifact.python and (python != artifact.python.removesuffix("t") or abi not in abis):
            yield f"Python {artifact.python}"
        if not needs.cpu or (plain and platform == f"linux_{needs.cpu}"):
            continue
        found = re.fullmatch(rf"manylinux_2_(\d{{1,4}})_{needs.cpu}", platform)
        glibc = int(found[1]) if found else 0
        if not needs.glibc or glibc < needs.glibc:
            lacking = (
                version
                for version in needs.versions
                if (first := first_platform(version, needs.cpu)) is None
                or first > max(glibc, OLDEST)
            )
            reason = f" (for {text})" if (text := ", ".join(lacking)) else ""
            yield f"{needs.platform}{reason}"


def running_python() -> str:
    """As `Artifact.python` would name it."""
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return f"cp{sys.version_info.major}{sys.version_info.minor}{threading}"
