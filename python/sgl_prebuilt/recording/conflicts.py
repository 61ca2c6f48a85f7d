"""The two versions of a file that git left with conflict markers."""

import re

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
