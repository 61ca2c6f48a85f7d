"""Functions whose tracing is skipped, and edits that no file shows. Dynamo guards only some."""

import os
from abc import ABC
from collections import namedtuple
from dataclasses import dataclass, field
from functools import partial
from os import getenv
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

OFFSET, TABLE = 1, {"rate": 2}
given = SimpleNamespace(prepare=lambda model: None, x=lambda: torch.ones(8, 16), keywords={})
given.constant = 2


def scaled_by(factor):
    return lambda x, power=2: x**power * factor


def looked_up(table):
    try:
        return table["extra"] + abs(-1)
    except KeyError:
        return abs(-2)


scale, settings = scaled_by(3), ModuleType("settings")


class Model(nn.Module):
    shift = 5

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Dropout()])
        self.weight, self.eps = nn.Parameter(torch.ones(16), requires_grad=False), 0.5

    def helper(self, x):
        return F.silu(x) + self.shift

    def forward(self, x, negate=False):
        for layer in self.layers:
            x = layer(x)
        x = scale(self.helper(x) * self.weight) + OFFSET + self.eps * TABLE["rate"]
        x = x + getattr(self, "bias", 0) + getattr(settings, "bias", 0) + looked_up(TABLE)
        return -x if negate else x


def model():
    given.prepare(made := Model().eval())
    return torch.compile(made)(given.x(), **given.keywords)


@torch.compiler.assume_constant_result
def _constant(read=lambda: given.constant):
    return read()


def assuming():
    return torch.compile(lambda x: x * _constant())(torch.ones(8))


def reading():
    return torch.compile(lambda x: x * int(getenv("a_" + "NUMBER".lower(), "7")))(torch.ones(8))


class Special(ABC):  # noqa: B024
    pass


class Number(float):
    pass


class Slotted:
    __slots__ = ("gain",)


class Pair:
    __match_args__, left, right = ("left",), 23, 29


class Row(namedtuple("Row", "width")):
    table = {"rate": 2}  # noqa: RUF012


def inheriting():
    return torch.compile(lambda x: x * Row(1).table["rate"] - 5)(torch.ones(8))


given.pair = Pair()
slotted, given.steps, given.lists, given.gain = Slotted(), {1, 9}, ([1], [1]), [2]
given.weight, given.rate = torch.ones(8), Number(0.5)


def is_there():
    try:
        return F.extra
    except AttributeError:
        return 13


def objects():
    def function(x, first, second):
        first.append(1)
        for step in given.steps:
            x = x * 2 + step
        x = x * len(second) * getattr(slotted, "gain", 3) + getattr(given.weight, "gain", 5)
        x = x + getattr(scale, "gain", 17) + getattr(Slotted, "_gain", 19) + is_there()
        x = x + hasattr(torch, "gain") + len(type(slotted).__name__) * len(scale.__name__)
        match given.pair:
            case Pair(factor):
                x = x * factor
        return x + (7 if isinstance(slotted, Special) else 11)

    return torch.compile(function)(torch.ones(8), *given.lists)


def subclassing():
    return torch.compile(lambda x: x * float(given.rate) + 2)(torch.ones(8))


def _with_a_factory(gain):
    @dataclass
    class Options:
        scale: int = field(default_factory=lambda: gain[0])

    return Options


def constructing():
    options = _with_a_factory(given.gain)
    return torch.compile(lambda x: x * options().scale + 3)(torch.ones(8))


def _on_the_model(edit):
    return partial(setattr, given, "prepare", edit)


def _with_input(make):
    return partial(setattr, given, "x", make)


def _marked(x):
    torch._dynamo.mark_dynamic(x, 0)
    return x


_doubling = lambda module, inputs, output: output * 2  # noqa: E731
EDITS = {
    "a global": partial(globals().update, OFFSET=4),
    "an entry of a table": partial(TABLE.update, rate=3),
    "a closure": partial(globals().update, scale=scaled_by(4)),
    "a default": partial(setattr, scale, "__defaults__", (3,)),
    "a method": partial(setattr, Model, "helper", lambda self, x: x.cos()),
    "a class's attribute": partial(setattr, Model, "shift", 6),
    "a method of torch's": partial(setattr, nn.ReLU, "forward", nn.Sigmoid.forward),
    "a function of torch's for another": partial(setattr, F, "silu", F.mish),
    "an environment variable": partial(os.environ.update, a_number="8"),
    "a new entry": partial(TABLE.update, extra=5),
    "a module's new attribute": partial(setattr, settings, "bias", 2),
    "a hidden builtin": partial(globals().update, abs=lambda n: 9),
    "a field": _on_the_model(lambda model: setattr(model, "eps", 0.25)),
    "a new field": _on_the_model(lambda model: setattr(model, "bias", 1)),
    "an instance's method": _on_the_model(lambda model: setattr(model, "helper", torch.sin)),
    "training mode": _on_the_model(nn.Module.train),
    "another layer": _on_the_model(lambda model: model.layers.__setitem__(0, nn.GELU())),
    "one more layer": _on_the_model(lambda model: model.layers.append(nn.Sigmoid())),
    "a hook": _on_the_model(lambda model: model.layers[1].register_forward_hook(_doubling)),
    "a global hook": partial(nn.modules.module.register_module_forward_hook, _doubling),
    "a weight's dtype": _on_the_model(nn.Module.double),
    "a weight that learns": _on_the_model(nn.Module.requires_grad_),
    "an argument": partial(given.keywords.update, negate=True),
    "an input's dtype": _with_input(lambda: torch.ones(8, 16).half()),
    "an input's strides": _with_input(lambda: torch.ones(16, 8).T),
    "a dynamic input": _with_input(lambda: _marked(torch.ones(8, 16))),
    "a native function for another": partial(setattr, torch, "relu", torch.neg),
    "a tensor's new attribute": partial(setattr, given.weight, "gain", 6),
    "a subclass of float": partial(setattr, given, "rate", Number(0.25)),
    "a function's new attribute": partial(setattr, scale, "gain", 6),
    "a class's new attribute": partial(setattr, Slotted, "_gain", 6),
    "an attribute that torch lacked": partial(setattr, torch, "gain", 6),
    "an attribute that raised": partial(setattr, F, "extra", 6),
    "a class's name": partial(setattr, Slotted, "__name__", "S"),
    "a function's name": partial(setattr, scale, "__name__", "f"),
    "the fields of a pattern": partial(setattr, Pair, "__match_args__", ("right",)),
    "a table of a named tuple": partial(Row.table.update, rate=3),
    "a filled slot": partial(setattr, slotted, "gain", 4),
    "one list twice": partial(setattr, given, "lists", ([1],) * 2),
    "the order of a set": partial(setattr, given, "steps", {*(9,), *(1,)}),
    "a virtual subclass": partial(Special.register, Slotted),
    "what a factory holds": partial(setattr, given, "gain", [3]),
    "a result that is assumed constant": partial(setattr, given, "constant", 3),
}
