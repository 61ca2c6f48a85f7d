"""Describes what programs can rely on: names, parameters, op schemas, subcommands and flags.

A description maps each subject, such as a function, to its parts, such as its parameters.
To describe a release, run this file with a Python that has that release installed. Then add its
routes and the environment variables that it documents, as tests/released/surface-0.2.0.json has.
"""

import argparse
import dis
import importlib
import inspect
import itertools
import json
from contextlib import suppress
from unittest import mock

import torch

MODULES = ("sgl_prebuilt", "sgl_prebuilt.ops", "sgl_prebuilt.build")
REQUIRED = "required"
_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def describe():
    return {**dict(_python()), **dict(_torch_ops()), **dict(_commands())}


def breaks(released, current):
    """What would stop a program that was written against `released`. Optional additions do not."""
    for subject, parts in released.items():
        if subject not in current:
            yield f"{subject} is gone"
            continue
        for part, old in parts.items():
            if (new := current[subject].get(part, "gone")) != old:
                yield f"{subject}: {part} was {old}, and is {new}"
        for part, new in current[subject].items():
            if part not in parts and new.endswith(REQUIRED):
                yield f"{subject}: {part} is new, and required"


def _python():
    for module in map(importlib.import_module, MODULES):
        yield f"{module.__name__}.__all__", dict.fromkeys(sorted(module.__all__), "listed")
        for name in sorted(module.__all__):
            subject, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from _class(subject, value, module.__all__)
            elif callable(value):
                yield f"{subject}()", _parameters(value)


def _class(subject, cls, public):
    bases = [base for base in cls.__mro__[1:-1] if not _is_ours(base) or base.__name__ in public]
    members = {f"base {base.__name__}": "inherited" for base in bases}
    if inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__):
        yield f"{subject}()", _parameters(cls)
    for name in sorted(_member_names(cls)):
        if name in _PROTOCOLS or not name.startswith("_"):
            is_method = inspect.isroutine(getattr(cls, name, None))
            members[name] = "a method" if is_method else "an attribute"
            if is_method:
                yield f"{subject}.{name}()", _parameters(getattr(cls, name))
    yield subject, members


def _member_names(cls):
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names.update(vars(base), inspect.get_annotations(base))
        for function in filter(inspect.isfunction, vars(base).values()):
            for load, store in itertools.pairwise(dis.get_instructions(function)):
                if store.opname == "STORE_ATTR" and "self" in load.argrepr:  # self.name = ...
                    names.add(store.argval)
    return names


def _is_ours(cls):
    return cls.__module__.startswith("sgl_prebuilt.")


def _parameters(function):
    parts = {}
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            parts["*" if p.kind is p.VAR_POSITIONAL else "**"] = "accepted"
        else:
            place = "" if p.kind is p.KEYWORD_ONLY else f" at {position}"
            default = REQUIRED if p.default is p.empty else f"default {p.default!r}"
            parts[p.name] = f"{p.kind.description}{place}, {default}"
    return parts


def _torch_ops():
    importlib.import_module("sgl_prebuilt.ops")
    schemas = torch._C._jit_get_all_schemas()
    for schema in sorted((s for s in schemas if s.name.startswith("sgl_prebuilt::")), key=str):
        parts = {"->": str(schema).rpartition(" -> ")[2]}
        for position, a in enumerate(schema.arguments):
            written = " that is written" if a.alias_info and a.alias_info.is_write else ""
            place = "by keyword" if a.kwarg_only else f"at {position}"
            default = f"default {a.default_value!r}" if a.has_default_value() else REQUIRED
            parts[a.name] = f"{a.type}{written} {place}, {default}"
        yield f"torch.ops.{schema.name}.{schema.overload_name or 'default'}", parts


def _commands():
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parse as called, suppress(SystemExit):
        importlib.import_module("sgl_prebuilt.cli").main([])
    yield from _command(called.call_args.args[0])


def _command(parser):
    parts, positions = {}, itertools.count()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from _command(subcommand)
            continue
        optional = not action.required or action.nargs in ("*", argparse.REMAINDER)
        default = f"default {action.default}" if optional else REQUIRED
        for name in action.option_strings or [f"argument {next(positions)}"]:
            parts[name] = f"{type(action).__name__.strip('_')}, nargs {action.nargs}, {default}"
            parts |= {f"{name} {choice}": "a choice" for choice in action.choices or ()}
    yield parser.prog, parts


if __name__ == "__main__":
    print(json.dumps({"interfaces": describe()}, indent=1))
