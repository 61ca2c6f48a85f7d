"""An op's parameters, read from the annotations of its public function."""

import builtins
import inspect
import numbers
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    torch.dtype: "ScalarType",
}


class Parameter(NamedTuple):
    name: str
    type: type
    optional: bool = False
    default: object = inspect.Parameter.empty
    #: For `Tensor | int` and the like: the number type that the public function also takes.
    scalar: "builtins.type | None" = None
    #: A parameter that joins a released op is keyword-only. It keeps its default in the primitive,
    #: so that calls of `.into` without it still work.
    keyword_only: bool = False

    @property
    def kind(self) -> str:
        """The launcher's letter for it."""
        letter = _SCHEMA_TYPES[self.type][0]
        return letter.lower() if self.optional else letter.upper()

    def in_primitive(self) -> list["Parameter"]:
        """A dtype only shapes the result. A tensor or a number is both: None, then the number."""
        if self.type is torch.dtype:
            return []
        if self.keyword_only:
            return [self]
        if self.scalar:
            return [
                Parameter(self.name, self.type, True),
                Parameter(f"{self.name}_value", self.scalar),
            ]
        return [Parameter(self.name, self.type, self.optional and self.name != "out")]

    def coerce(self, value: Any) -> Any:
        """`value` as exactly the declared type; a NumPy scalar or an int for a float is fine."""
        if value is None and self.optional:
            return None
        if self.type is torch.Tensor:
            if isinstance(value, torch.Tensor):
                if value.layout is not torch.strided or value.is_nested:
                    raise TypeError(f"{self.name} must be a dense tensor")
                return value
        elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        elif self.type is bool:
            if not isinstance(value, torch.Tensor) and value in (0, 1):
                return bool(value)
        elif isinstance(value, numbers.Real if self.type is float else numbers.Integral):
            number = self.type(value)
            if self.type is int and not -(2**63) <= number < 2**63:
                raise ValueError(f"{self.name} = {value} does not fit in 64 bits")
            return number
        raise TypeError(f"{self.name} must be {self.type.__name__}, got {type(value).__name__}")


def parameters_of(function: Callable[..., object]) -> list[Parameter]:
    hints = typing.get_type_hints(function)
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        options = typing.get_args(hints[name]) or (hints[name],)
        optional = type(None) in options
        scalar = options[1] if len(options) > 1 and not optional else None
        by_name = parameter.kind is parameter.KEYWORD_ONLY
        parameters.append(Parameter(name, options[0], optional, parameter.default, scalar, by_name))
    return parameters


def schema(parameters: Sequence[Parameter], written: Collection[str]) -> str:
    """The parameters in torch's schema language."""
    texts = []
    for index, (name, type_, optional, default, *_) in enumerate(parameters):
        alias = f"(a{index}!)" if name in written else ""
        value = "" if default is inspect.Parameter.empty else f"={default}"
        texts.append(f"{_SCHEMA_TYPES[type_]}{alias}{'?' if optional else ''} {name}{value}")
    return ", ".join(texts)
