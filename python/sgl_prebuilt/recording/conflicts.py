"""The two versions of a file that git left with conflict markers."""

import re
from typing import Any

AFTER_A_MERGE = (
    "If a line-by-line merge left it so, take both versions of the file, and join them with "
    "`sgl-prebuilt record --merge`"
)
#: The tables of a section whose entries others refer to.
_REFERRED_TO = ("contents", "distributions", "licences")

# The middle part is the common ancestor, which the diff3 styles show.
_CONFLICT = re.compile(
    rb"^<{7,}(?: [^\n]*)?\r?\n(?P<ours>(?:(?![<|=]{7})[^\n]*\n)*)"
    rb"(?:\|{7}[^\n]*\n(?:(?![<=]{7})[^\n]*\n)*)?"
    rb"={7,}\r?\n(?P<theirs>(?:(?![<>]{7})[^\n]*\n)*)>{7}[^\n]*\n?",
    re.MULTILINE,
)
_MARKER = re.compile(rb"^(<{7}|={7}|>{7})", re.MULTILINE)


def conflict_sides(data: bytes) -> list[bytes]:
    """Ours and theirs, or nothing if there is no conflict. No line of JSON looks like a marker."""
    if not _MARKER.search(data):
        return []
    return [_CONFLICT.sub(side, data) for side in (rb"\g<ours>", rb"\g<theirs>")]


def share_tables(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Git may give both sides an artifact, and only one side the files that it refers to."""
    for kind in ours.keys() & theirs.keys():
        for name in _REFERRED_TO:
            own, other = ours[kind].get(name, {}), theirs[kind].get(name, {})
            ours[kind][name], theirs[kind][name] = other | own, own | other
