"""Dynamo's guards for one trace, in a form that another process can evaluate.

Many guards compare addresses, and some are left out because nothing changes within a process. So
each guarded value is described in full, and only a digest of that is stored.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from types import (
    CodeType,
    ModuleType,
)
from typing import Any, NamedTuple

from torch._dynamo import guards
from torch._dynamo.source import GlobalSource
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from sgl_prebuilt.capture.values import opaque
from sgl_prebuilt.compilers.inductor.traces.descriptions import Describer, fields_of

#: Dynamo puts the builtins among a function's globals, under a name that differs in each process.
BUILTINS = "__sgl_prebuilt_builtins"
#: For each such name in this process, the one that is stored.
_stable_names: dict[str, str] = {}
#: In place of a description that could not cover the value.
UNKNOWN = "?"
#: The kind of a check that is not Dynamo's: whether an object has an attribute.
LOOKUP = "LOOKUP"
#: These guard no value. The facts of a shortcut cover them.
AMBIENT = frozenset(
    {"GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE", "GRAD_MODE", "SHAPE_ENV"}
    | {"DETERMINISTIC_ALGORITHMS", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE"}
    | {"FX_ANNOTATION"}
)


class Check(NamedTuple):
    source: Source
    #: The name of Dynamo's guard, and its further arguments.
    kind: str
    keywords: dict[str, Any]
    #: Those of the value's fields that the traced code names, and that have no guard of their own.
    fields: tuple[str, ...] = ()
    digest: str = ""


class Layout(NamedTuple):
    """Of a tensor, with None for what is dynamic."""

    source: Source
    size: tuple[int | None, ...]
    stride: tuple[int | None, ...]


class Sizes(NamedTuple):
    """Which sizes a trace is valid for, and how Dynamo came to make some of them dynamic."""

    layouts: list[Layout]
    #: Python expressions about the dynamic sizes.
    guards: list[str]
    #: The integer arguments that are constants in it.
    integers: dict[str, int]
    #: By the name of a source: Dynamo's state for it, and the symbol that it got.
    dynamic: dict[str, Any]
    symbols: dict[str, str]
    #: The module behind each global through which Dynamo reaches another file's.
    imports: dict[str, str]
    #: For each layout, what `sizes.inherited` gave.
    inherited: list[list[int]]
    #: Dynamo's setting, which `dynamic=True` turns off.
    assumes_static: bool

    @classmethod
    def from_bytes(cls, data: bytes) -> "Sizes":
        layouts, *rest = pickle.loads(data)
        return cls(list(map(Layout._make, layouts)), *rest)


class Frame:
    """A call that Dynamo is asked to trace."""

    def __init__(self, globals: dict[str, Any], locals: Mapping[str, Any]) -> None:
        self.scope = {"G": globals, "L": locals}
        self._helpers = {**SYMPY_INTERP, **guards._get_closure_vars()}
        self._values: dict[Source, Any] = {}

    def value(self, source: Source) -> Any:
        return source.get_value(self.scope, self._helpers, self._values)

    def values(self) -> list[Any]:
        """All that have been asked for, and the objects on the way to them."""
        return list(self._values.values())

    def satisfies(self, guard: str) -> bool:
        return bool(eval(_compiled(guard), self._helpers | self.scope))

    def digests(self, checks: list[Check]) -> Iterator[str]:
        describer = Describer(partial(self._classes, checks))
        for check in checks:
            try:
                value = self.value(check.source)
                text = f"{describer.identity(value)} {self._describe(check, value, describer)}"
            except Exception:  # the objects are anyone's
                text = "absent" if check.kind == "HASATTR" else UNKNOWN
            yield text if text == UNKNOWN else opaque(text)

    def _classes(self, checks: list[Check]) -> list[type]:
        """Those that are guarded, and those of the other guarded values."""
        values = (self.value(check.source) for check in checks if check.kind != "HASATTR")
        return list(dict.fromkeys(v if isinstance(v, type) else type(v) for v in values))

    def _describe(self, check: Check, value: Any, describer: Describer) -> str:
        keywords = check.keywords
        match check.kind:
            case "HASATTR":
                return "present"
            case "LOOKUP":
                return describer.attribute(value, keywords["key"])
            case "NOT_NONE_MATCH":
                return str(value is None)
            case "NOT_PRESENT_IN_GENERIC_DICT":
                return str(keywords["attr"] in vars(value))
            case "DICT_CONTAINS" | "DICT_NOT_CONTAINS" | "SET_CONTAINS" | "SET_NOT_CONTAINS":
                return str(keywords["key"] in value)
            case "DUPLICATE_INPUT":
                return str(value is self.value(keywords["source_b"]))
            case "SEQUENCE_LENGTH" | "EMPTY_NN_MODULE_HOOKS_DICT":
                return describer.sequence(value)
            case "DICT_KEYS_MATCH" | "MAPPING_KEYS_CHECK":
                return f"{describer.sequence(value)} {describer.constant(list(value))}"
            case "ORDERED_DICT_ORDER_MATCH":
                orders = list(OrderedDict.keys(value)), list(dict.keys(value))
                return f"{describer.sequence(value)} {describer.constant(orders)}"
            case "TYPE_MATCH":
                return describer.instance(value, check.fields)
            case "CONSTANT_SUBCLASS_MATCH":
                return describer.scalar(value, check.fields)
            case "TENSOR_MATCH":
                return describer.tensor(value, check.fields)
            case "EQUALS_MATCH" | "CONSTANT_MATCH" | "BOOL_MATCH" | "NONE_MATCH":
                return describer.constant(value)
            case "ID_MATCH" | "CLOSURE_MATCH" | "FUNCTION_MATCH" | "BUILTIN_MATCH":
                return describer.constant(value)
            case "CLASS_MATCH" | "MODULE_MATCH":
                return describer.constant(value)
        raise TypeError(check.kind)


def checks_of(
    output: Any, frame: Frame, traced: Sequence[CodeType], lookups: Iterable[tuple[Source, str]]
) -> list[Check]:
    """`output` is Dynamo's OutputGraph. Each gets the digest that it has for this frame."""
    found, guarded = [], {guard.name for guard in output.guards}
    named = {
        name for code in traced for name in (*code.co_names, *code.co_consts) if type(name) is str
    }
    for guard in sorted(output.guards, key=lambda g: (renamed(g.name), g.create_fn_name())):
        if (kind := guard.create_fn_name()) not in AMBIENT:
            keywords = getattr(guard.create_fn, "keywords", {})
            kept = {n: v for n, v in keywords.items() if n not in ("value", "recompile_hint")}
            has_fields = kind in ("TYPE_MATCH", "TENSOR_MATCH", "CONSTANT_SUBCLASS_MATCH")
            own = fields_of(frame.value(guard.originating_source)) if has_fields else {}
            unguarded = (n for n in named & own.keys() if f"{guard.name}.{n}" not in guarded)
            found.append(Check(guard.originating_source, kind, kept, tuple(sorted(unguarded))))
    ordered = sorted(lookups, key=lambda pair: (renamed(pair[0].name), pair[1]))
    found += [Check(source, LOOKUP, {"key": name}) for source, name in ordered]
    return [c._replace(digest=text) for c, text in zip(found, frame.digests(found), strict=True)]


def guard_of(check: Check) -> Any:
    create = getattr(guards.GuardBuilder, check.kind)
    return check.source.make_guard(partial(create, **check.keywords) if check.keywords else create)


def imports_of(output: Any) -> dict[str, str]:
    """Also those modules that Dynamo has named after their addresses, which get stable names."""
    imports = dict(output.import_sources)
    _stable_names[output.name_of_builtins_dict_key_in_fglobals] = BUILTINS
    for name in output.installed_globals:
        if isinstance(module := output.global_scope[name], ModuleType):
            _stable_names[name] = f"__import_{module.__name__.replace('.', '_dot_')}"
            imports[_stable_names[name]] = module.__name__
    return dict(sorted(imports.items()))


def renamed(text: str) -> str:
    """A global's name, or an expression."""
    return re.sub(r"\b_\w+(/\d+)?", lambda found: _stable_names.get(found[0], found[0]), text)


def pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, tuple) and type(value).__module__.startswith(str(__package__)):
            return tuple, (list(value),)  # so that no later release needs a class of this one
        if type(value) is GlobalSource:
            return GlobalSource, (renamed(value.global_name),)
        if isinstance(value, Source):  # which keeps its name and its hash once they are computed
            return type(value), tuple(getattr(value, f.name) for f in fields(value) if f.init)
        return NotImplemented


_compiled: Callable[[str], CodeType] = cache(partial(compile, filename="<guard>", mode="eval"))
