"""The user's program as the image gets it: its command and its variables, with no secret."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from sgl_prebuilt.capture.values import is_idle

#: Where the current folder is in the image.
HOME = Path("/app")
_SECRET = re.compile(
    r"(^|[-_])(key|token|password|passwd|credentials?|auth|authorization)$|api[-_]?keys?|secret",
    re.I,
)
_NO_SECRET = re.compile(r"(^|[-_])(no|disable|enable|use|max|min|per|[be]os|pad|stop)[-_]", re.I)
_TAKES_SEVERAL = re.compile(r"--api[-_]key")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(?P<name>(?P<option>--)?[\w-]+)(?(option)(=|\s+(?!-))|\\?["']?\s*[=:]\s*)"""
    r"""(Bearer |Basic )?((?P<quote>\\?["'])(?P<quoted>.+?)(?P=quote)|(?P<bare>[^\s"';&|]+)))"""
)
_LOGIN = re.compile(r"://([^/@\s]+)@")
_SHORTEST_SECRET = 8
#: Where a secret starts and ends in a word, and what it is called.
_Span = tuple[int, int, str]
_DECIDES_CODE = re.compile(
    r"(VLLM|SGLANG|FLASHINFER|(PY)?TORCH\w*|TRITON|ATEN|CUTE)_\w+|OMP_NUM_THREADS", re.ASCII
)
_HARMLESS_VALUE = re.compile(r"-?\d{1,6}|true|false|avx2|avx512|default", re.I | re.ASCII)


def entry_point(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command in the image, and the variables that have to give it its secrets there."""
    names: dict[str, str] = {}
    words, option = [], ""
    for word in map(_in_the_image, command):
        is_a_value = _is_secret(option) and not word.startswith("--")
        spans = [(0, len(word), option)] if is_a_value else _secrets_in(word)
        words.append(_with_variables(word, spans, names))
        takes_several = is_a_value and _TAKES_SEVERAL.fullmatch(option)
        option = word if re.fullmatch(r"--[\w-]+", word) else option if takes_several else ""
    if not names:
        return list(map(_in_the_image, command)), []
    return ["sh", "-c", f'exec {" ".join(words)} "$@"', "sh"], list(names)


def variables_of() -> tuple[dict[str, str], list[str]]:
    """Those that may decide what is compiled: with values that are no secrets, and the others."""
    names = sorted(n for n in os.environ if _DECIDES_CODE.fullmatch(n) and not is_idle(n))
    names = [name for name in names if not _is_secret(name)]
    plain = {n: os.environ[n] for n in names if _HARMLESS_VALUE.fullmatch(os.environ[n])}
    entries = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if own := [_in_the_image(entry) for entry in entries if Path(entry).is_relative_to(Path.cwd())]:
        plain["PYTHONPATH"] = os.pathsep.join(own)
    return plain, [name for name in names if name not in plain]


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not _NO_SECRET.search(name)


def _secrets_in(word: str) -> Iterator[_Span]:
    """The word may be a script, a header, JSON or a URL."""
    name, equals, _ = word.partition("=")
    if equals and re.fullmatch(r"[\w-]+", name) and _is_secret(name):
        yield len(name) + 1, len(word), name
    for found in _ASSIGNMENT.finditer(word):
        value = "quoted" if found["quoted"] else "bare"
        # In a script, `key=` is more often Python's.
        if _is_secret(found["name"]) and found["name"] != "key" and found[value][0] != "$":
            yield *found.span(value), found["name"]
    yield from ((*found.span(1), "LOGIN") for found in _LOGIN.finditer(word))
    for name, text in os.environ.items():
        if len(text) >= _SHORTEST_SECRET and _is_secret(name):
            yield from ((*found.span(), name) for found in re.finditer(re.escape(text), word))


def _with_variables(word: str, spans: Iterable[_Span], values: dict[str, str]) -> str:
    """For a shell, which refuses to start without them, so that no server is left open."""
    parts, done = [], 0
    for start, end, label in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            stem = re.sub(r"[^A-Z0-9]", "_", label.upper()).lstrip("_0123456789")
            names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            secret = word[(start := max(start, done)) : end]
            name = next(name for name in names if values.setdefault(name, secret) == secret)
            parts += [word[done:start] and shlex.quote(word[done:start]), f'"${{{name}:?}}"']
            done = end
    return "".join(parts) + (shlex.quote(word[done:]) if word[done:] or not parts else "")


def _in_the_image(word: str) -> str:
    path = Path(word)
    if "/" in word and Path(os.path.abspath(path.parent)) == Path(sys.executable).parent:  # noqa: PTH100
        return path.name
    if path.is_absolute() and path.is_relative_to(Path.cwd()) and Path.cwd() != Path("/"):
        return str(HOME / path.relative_to(Path.cwd()))
    return word
