"""Takes out of torch's pickles all that is only for debugging, and so may be private.

That is the environment, the lines of the traced source with their paths, and the logged key. They
lie in many places, which differ between releases. So this rewrites a pickle's strings, and those of
the pickles inside it, without loading it.
"""

import io
import pickle
import pickletools
import re
import struct
import tokenize

from sgl_prebuilt._shared.privacy import holds_home

#: The fields that only torch's logs use, and those of a stack's frame that hold its source line.
_LOGGED = re.compile(
    r"\w*graph_str|inductor_provenance\w+_str|maybe_user_loc|_line|_lines|_lines_dedented"
)
#: Starts a copy of the code that was run for tuning, which the wrapper holds as its docstring.
_TUNING_BLOCK = re.compile(r'r?"""\s*Compile-time auto-tuning block')
_LINE_OF_A_KEY = re.compile(r"\[[a-z2-7]{51}\] ")
#: From the start of a stack trace on. What comes before it may be a reason that torch tests for.
_TRACE = re.compile(r'(File "[^"\n]*", line \d+|# File: \S+:\d+).*', re.DOTALL)
_LEFT_OVER = re.compile(rb'File "[^"\n]*", line \d+|# File: \S+:\d+|os\.environ\[')
_HEADERS = b"\x80\x04", b"\x80\x05"


def scrubbed(data: bytes) -> bytes | None:
    """None if it would still be private."""
    data = _rewritten(data)
    return None if _LEFT_OVER.search(data) or holds_home(data) else data


def _rewritten(data: bytes) -> bytes:
    """Anything but a pickle is left as it is."""
    try:
        steps = list(pickletools.genops(data)) if data.startswith(_HEADERS) else []
    except ValueError:
        return data
    if not steps or steps[-1][2] != len(data) - 1:
        return data
    parts, memo, last = [], [], ""  # `last` is the string that was pushed last: a field's name
    ends = [start for _, _, start in steps[1:]]
    for (step, value, start), end in zip(steps, [*ends, None], strict=True):
        if step.name == "FRAME":  # optional, and its length would be wrong
            continue
        part = data[start:end]
        if step.name == "MEMOIZE":
            memo.append(last)
        elif "UNICODE" in step.name:
            part, last = _pushed(_cleaned(last, str(value))), str(value)
        else:
            part = _pushed(_rewritten(value)) if type(value) is bytes else part
            last = memo[value] if step.name.endswith("BINGET") else ""  # type: ignore[index]
        parts.append(part)
    return b"".join(parts)


def _cleaned(field: str, text: str) -> str | None:
    if field == "extern_libs_key":
        # Torch compares this before it has chosen its libdevice. Each kernel's own key covers that.
        return None
    if _LOGGED.fullmatch(field) or _LINE_OF_A_KEY.match(text):
        return ""
    if field in ("co_filename", "filename", "framework_loc") and ".py" in text:
        return text.rpartition("/")[2]
    return _without_comments(text) if field == "source_code" else _TRACE.sub("", text)


def _pushed(value: str | bytes | None) -> bytes:
    if value is None:
        return pickle.NONE
    if isinstance(value, bytes):
        return pickle.BINBYTES8 + struct.pack("<Q", len(value)) + value
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _without_comments(code: str) -> str:
    """The kernels' sources are strings in this code, and stay as they are."""
    lines = io.StringIO(code).readlines()
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip() + "\n"
        elif token.type == tokenize.STRING and _TUNING_BLOCK.match(token.string):
            first, last = token.start[0] - 1, token.end[0]
            lines[first:last] = [""] * (last - first)
    return "".join(lines)
