"""Tells whether the texts in a trace may be private. Those of the traced source are not."""

import os
import pickletools
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from sgl_prebuilt._shared.privacy import holds_home
from sgl_prebuilt.compilers.inductor.traces.conditions import Check, pickled

#: A shorter value is in many a name by chance.
_SHORTEST_SECRET = 8
#: Of the name of a layer or a setting, as in `fc1` or `id2label`, and not of a token.
_WORD = re.compile(r"([A-Z]?[a-z]{1,16}|[A-Z]{1,16})?\d{0,4}")
_CLASS = re.compile(r"<class '(?P<module>[\w.]+)\.(?P<name>\w+)'>")


class Texts:
    def __init__(self, traced: Sequence[CodeType], checks: Sequence[Check]) -> None:
        parts = ((c.co_names, c.co_varnames, c.co_consts) for c in traced)
        self._written = set(_strings(tuple(parts)))
        self._keys = _texts(pickled([key for check in checks for key in _keys(check)]))

    def is_private(self, data: bytes) -> bool:
        """For the sizes or the checks, which hold the keys of the dicts that were read."""
        keys = [key for key in self._foreign(self._keys) if not _reads_like_a_name(key)]
        values = [value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET]
        private = {*values, *keys, *(repr(key)[1:-1] for key in keys)}
        texts = "\0".join(self._foreign(_texts(data)))
        return holds_home(data) or any(text in texts for text in private)

    def are_computed(self, constants: tuple[Any, ...]) -> bool:
        """For the constants of Dynamo's bytecode."""
        return bool(self._foreign(set(_strings(constants)) - self._keys))

    def _foreign(self, texts: set[str]) -> list[str]:
        others = texts - self._written
        return [t for t in others if t not in sys.modules and not t.startswith("__import_")]


def _reads_like_a_name(key: str) -> bool:
    if found := _CLASS.fullmatch(key):  # transformers has a registry by `str(type(model))`
        return found["name"] in getattr(sys.modules.get(found["module"]), "__dict__", ())
    return all(map(_WORD.fullmatch, re.split("[._]|(?<=[a-z]{2})2(?=[a-z]{2})", key)))


def _keys(check: Check) -> Iterator[Any]:
    yield check.keywords.get("key")
    source: Any = check.source
    while source is not None:
        if not hasattr(index := getattr(source, "index", None), "make_guard"):
            yield index
        source = getattr(source, "base", None)


def _strings(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) in (tuple, frozenset):
        for item in value:
            yield from _strings(item)


def _texts(data: bytes) -> set[str]:
    values = (value for _, value, _ in pickletools.genops(data) if type(value) in (str, bytes))
    return {os.fsdecode(value) for value in values}  # type: ignore[arg-type]
