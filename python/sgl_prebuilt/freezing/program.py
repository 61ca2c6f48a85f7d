"""The user's program as the image gets it: its command and its variables, with no secret."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from sgl_prebuilt.capture.values import is_idle
from sgl_prebuilt.freezing.secrets import Span, is_secret, secrets_of, starts_a_script, words_of
from sgl_prebuilt.integrations import sglang

#: Where the current folder is in the image.
HOME = Path("/app")
SHELLS = "sh", "bash", "dash", "zsh"
_PATH_STARTS = r"(?<![\w./~})-])"
_DECIDES_CODE = re.compile(
    r"(VLLM|SGLANG|FLASHINFER|(PY)?TORCH\w*|TRITON|ATEN|CUTE)_\w+|OMP_NUM_THREADS", re.ASCII
)
_HARMLESS_VALUE = re.compile(r"-?\d{1,6}|true|false|avx2|avx512|default", re.I | re.ASCII)


def entry_point(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command in the image, and the variables that have to give it its secrets there."""
    command, words = list(map(_in_the_image, command)), []
    variables: dict[str, str] = {}
    for at, spans in enumerate(secrets_of(command)):
        has_a_shell = any(Path(word).name in SHELLS for word in command[:at])
        is_script = has_a_shell and starts_a_script(command[at - 1])
        words.append(_for_a_shell(command[at], spans, variables, is_script))
    if not variables:
        return command, []
    return ["sh", "-c", f'exec {" ".join(words)} "$@"', "sh"], list(variables)


def variables_of() -> tuple[dict[str, str], list[str]]:
    """Those that may decide what is compiled: with values that are no secrets, and the others."""
    names = sorted(n for n in os.environ if _DECIDES_CODE.fullmatch(n) and not is_idle(n))
    names = [name for name in names if not is_secret(name)]
    plain = {n: os.environ[n] for n in names if _HARMLESS_VALUE.fullmatch(os.environ[n])}
    if sglang.is_switched_on():  # without the plugin, SGLang would compile other kernels
        plain[sglang.SWITCH] = "1"
    entries = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if own := [_in_the_image(entry) for entry in entries if Path(entry).is_relative_to(Path.cwd())]:
        plain["PYTHONPATH"] = os.pathsep.join(own)
    return plain, [name for name in names if name not in plain]


def names_this_machine(script: str) -> bool:
    """Whether it has a path that the image lacks."""
    return _in_the_image(script) != script or "bin/activate" in script


def _for_a_shell(word: str, spans: list[Span], variables: dict[str, str], is_script: bool) -> str:
    """A shell refuses to go on without these variables, so that no server is left open."""
    text, done = "", 0
    for start, end, label in spans:
        stem = "_".join(words_of(label)).upper().lstrip("_0123456789")
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        name = next(n for n in names if variables.setdefault(n, word[start:end]) == word[start:end])
        before, quote = word[done:start], _open_quote(word[:start]) if is_script else ""
        text += before if is_script else before and shlex.quote(before)
        text, done = f'{text}{quote}"${{{name}:?}}"{quote}', end
    if is_script or not spans:  # the script's own shell reads them, so that they stay text
        return shlex.quote(text + word[done:])
    return text + (word[done:] and shlex.quote(word[done:]))


def _open_quote(script: str) -> str:
    for quote in ("", "'"):
        with suppress(ValueError):
            shlex.split(script + quote, comments=True)
            return quote
    return '"'


def _in_the_image(text: str) -> str:
    python, here = Path(sys.executable).parent, Path.cwd()
    for folder in {str(python), os.path.relpath(python), f"./{os.path.relpath(python)}"}:
        text = re.sub(rf"{_PATH_STARTS}{re.escape(folder)}/(?=\w)", "", text)
    return (
        re.sub(rf"{_PATH_STARTS}{re.escape(str(here))}(?![\w.-])", str(HOME), text)
        if here.name
        else text
    )
