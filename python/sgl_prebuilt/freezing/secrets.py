"""Finds secrets in a command or a script: by what they are called, and by what they look like."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_NAME = re.compile(
    r"(^| )(token|keys?|pass(word|wd|phrase)?|secrets?|credentials?|auth(orization)?|sig(nature)?)$"
    r"|(api|access|auth|hf|secret)(key|token)s?$|password$"
)
#: Switches, and the tokens and keys of models and data.
_HARMLESS_NAME = re.compile(
    r"^(no|disable|enable|require) |(^| )("
    r"(max|min|per|[be]os|pad|unk|mask|sep|cls|stop|start|end|first|image|video|audio) token"
    r"|(text|cache|sort|prompt|input|output|label|id|data|column|stop) keys?"
    r"|(forward|backward|single|one|two|first|second|custom|pre|post) pass)$"
)
_HARMLESS_VALUE = re.compile(r"none|null|true|false|<.*>|\$.*|--?[a-z][a-z-]*|", re.I | re.DOTALL)
_TAKES_SEVERAL = re.compile(r"--api[-_]keys?")
_OPTION = re.compile(r"--?[a-zA-Z][\w.-]*")
_QUOTED = r"""(?P<quote>\\?["'])(?P<value>.+?)(?P=quote)"""
#: Each has a `name`, and then a `value` or a `bare` one. They look ahead, since they may overlap.
_ASSIGNMENTS = [
    re.compile(rf"(?<![\w.-])(?={pattern})", re.I)
    for pattern in (
        rf"""(?P<name>--?[\w.-]+)[ \t]+(\\\n\s*)?({_QUOTED}|(?P<bare>[^\s"';&|]+))""",
        r"""(?P<name>--api[-_]keys?)[ \t]+(?P<value>\w[\w+/=.-]*([ \t]+\w[\w+/=.-]*)+)""",
        rf"""(?<!\()(?<!, )(?P<name>[\w.-]+)=({_QUOTED}|(?P<bare>[^\s"';&|]+))""",
        rf"""(?P<name>[\w.-]+)(\\?["']\s*:| +=)\s*({_QUOTED}|(?P<bare>\[.*?\]|\d+))""",
        r"""(?P<name>[\w-]+): *((bearer|basic|token) +)?(?P<value>[^\s"']+)""",
    )
]
_LOGIN = re.compile(r"://([^/\s$]+)@")
#: Of Hugging Face, OpenAI, GitHub and AWS, and JSON web tokens.
_TOKEN = re.compile(r"\b(hf_[a-zA-Z]{30,}|(sk-|gh[pous]_|eyJ)[\w.-]{24,}|AKIA[A-Z\d]{16})")
_SHORTEST_KNOWN = 8


class Span(NamedTuple):
    start: int
    end: int
    name: str


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+(?![a-z])", name)]


def is_secret(name: str) -> bool:
    words = " ".join(words_of(name))
    return bool(_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def starts_a_script(option: str) -> bool:
    return bool(re.fullmatch("-[a-z]*c", option))


def secrets_of(command: Sequence[str]) -> Iterator[list[Span]]:
    """For each word."""
    option = ""
    for word in command:
        name, equals, value = word.partition("=")
        if is_secret(option) and _may_be_one(word) and not word.startswith("--"):
            yield [Span(0, len(word), option)]
            option = option if _TAKES_SEVERAL.fullmatch(option) else ""
            continue
        if (
            equals
            and re.fullmatch(r"[\w.-]+", name)
            and is_secret(name)
            and not starts_a_script(option)
        ):
            yield [Span(len(name) + 1, len(word), name)] if _may_be_one(value) else []
        else:
            yield secrets_in(word)
        option = word if _OPTION.fullmatch(word) else ""


def secrets_in(text: str) -> list[Span]:
    """In a script, a header, JSON or a URL. They come in order, and do not overlap."""
    spans = [*known_secrets_in(text), *(Span(*m.span(1), "login") for m in _LOGIN.finditer(text))]
    for found in (found for pattern in _ASSIGNMENTS for found in pattern.finditer(text)):
        group = "value" if found["value"] else "bare"
        if is_secret(found["name"]) and _may_be_one(found[group]):
            spans.append(Span(*found.span(group), found["name"]))
    apart: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if apart and span.start < apart[-1].end:
            apart[-1] = apart[-1]._replace(end=max(span.end, apart[-1].end))
        else:
            apart.append(span)
    return apart


def known_secrets_in(text: str) -> Iterator[Span]:
    """Those that are sure: a service's token, or the value of a secret variable."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_KNOWN and is_secret(name) and _may_be_one(value):
            yield from (Span(*found.span(), name) for found in re.finditer(re.escape(value), text))
    yield from (Span(*found.span(), "token") for found in _TOKEN.finditer(text))


def _may_be_one(value: str) -> bool:
    is_a_file = "/" in value and os.path.exists(value)  # noqa: PTH110 (it may be too long for one)
    return not (is_a_file or _HARMLESS_VALUE.fullmatch(value))
