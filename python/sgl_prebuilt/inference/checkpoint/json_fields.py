"""Typed access to the fields of a JSON configuration file."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.files import read_json


class JsonFields:
    """A field that is absent or null takes its default; one without a default is required."""

    def __init__(self, origin: str, fields: dict[str, Any]) -> None:
        self.origin = origin
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self.nulls = fields.keys() - self.fields.keys()

    def with_defaults(self, defaults: Mapping[str, Any]) -> "JsonFields":
        """Fills in the absent fields. A null stays, since it can mean "none", as for a window."""
        return JsonFields(self.origin, {**defaults, **dict.fromkeys(self.nulls), **self.fields})

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value) or not 0 < value < 2**31:
            self.refuse(key, "it must be a positive whole number")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.fields.get(key, default)
        if value is None:
            raise CheckpointError(f"{self.origin} lacks {key}")
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 <= value < math.inf
        ):
            self.refuse(key, "it must be a number, and not negative")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        if value == 0:
            self.refuse(key, "it must be positive")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.fields.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, options: list[str], default: str | None = None) -> str:
        value = self.fields.get(key, default)
        if value not in options:
            self.refuse(key, f"the supported values are {', '.join(options)}")
        return str(value)

    def ids(self, key: str) -> list[int]:
        value = self.fields.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(type(item) in (int, float) and item % 1 == 0 for item in values):
            self.refuse(key, "it must be an id or a list of them")
        return list(map(int, values))

    def section(self, key: str) -> dict[str, Any]:
        value = self.fields.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return value

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self.fields.get(key))[:200]
        raise CheckpointError(f"{self.origin}: cannot use {key} = {value}: {reason}")


def read_settings(path: Path, *, optional: bool = False) -> JsonFields:
    return JsonFields(str(path), read_json(path, optional=optional))
