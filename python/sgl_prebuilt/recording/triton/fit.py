"""Which of a recorded kernel's variants are valid for a launch, and which is the best of those."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_prebuilt.recording.triton.section import ALIGNED, Specialisation

_INT32 = range(-(2**31), 2**31)
#: The operations of build/conditions.py, as Python does them on constexprs.
_OPERATIONS: dict[str, Callable[..., int]] = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "extsi": int},
    **{"divsi": operator.floordiv, "remsi": operator.mod, "minsi": min, "maxsi": max},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
    **{"shli": operator.lshift, "shrsi": operator.rshift, "eq": operator.eq, "ne": operator.ne},
    **{"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge},
    "select": lambda condition, a, b: a if condition else b,
}


@dataclass(frozen=True)
class Candidate:
    """What a compiled variant assumes of a launch."""

    assumed: Specialisation
    #: The constexprs that it takes at run time, and the arithmetic that it does on them.
    varied: Sequence[str] = ()
    conditions: Sequence[Sequence[Any]] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Candidate":
        assumed = Specialisation(fields["signature"], fields["constants"], fields["options"])
        return cls(assumed, fields.get("varied", ()), fields.get("conditions", ()))

    @property
    def rank(self) -> tuple[int, int]:
        """Higher for a more specialised variant."""
        return len(self.assumed.constants), self.assumed.signature.count(ALIGNED)

    def differences(self, launch: Specialisation) -> Iterator[str]:
        """Each way in which the launch breaks what the variant assumes."""
        own = self.assumed
        for name in {**launch.options, **own.options}:
            if launch.options.get(name) != own.options.get(name):
                yield f"{name} is {launch.options.get(name)}, not {own.options.get(name)}"
        for name, value in own.constants.items():
            found = launch.constants.get(name, own)
            if repr(found) != repr(value):  # to tell 1 from True, and 0.0 from -0.0
                yield f"{name} is {launch.show(name)}, not {own.show(name)}"
        for name, wanted in own.params.items():
            if not self._takes(name, wanted, launch):
                yield f"{name} is {launch.show(name)}, not {own.show(name)}"
        values = {name: launch.constants.get(name) for name in self.varied}
        if all(type(v) is int for v in values.values()) and not _exact(self.conditions, values):
            shown = ", ".join(f"{name}={value}" for name, value in values.items())
            yield f"with {shown}, 32-bit arithmetic would overflow, or divide a negative number"

    def _takes(self, name: str, wanted: str, launch: Specialisation) -> bool:
        if name in launch.params:
            return launch.params[name] in (wanted, wanted + ALIGNED)
        value = launch.constants.get(name)
        # The JIT makes a constant of any integer that is 1.
        if (
            type(value) is not int
            or value not in _INT32
            or (value != 1 and name not in self.varied)
        ):
            return False
        return wanted == "i32" or (wanted == "i32" + ALIGNED and value % 16 == 0)


def best_fit(candidates: Mapping[str, Candidate], launch: Specialisation) -> str | None:
    valid = (name for name, c in candidates.items() if not any(c.differences(launch)))
    return max(valid, key=lambda name: (candidates[name].rank, name), default=None)


def nearest(candidates: Mapping[str, Candidate], launch: Specialisation) -> list[str]:
    """How the launch differs from the variant that it differs from least."""
    return min((list(c.differences(launch)) for c in candidates.values()), key=len, default=[])


def _exact(steps: Sequence[Sequence[Any]], constants: Mapping[str, Any]) -> bool:
    values = dict(constants)
    for index, (operation, *names) in enumerate(steps):
        operands = [values[name] if isinstance(name, str) else name for name in names]
        if operation in ("divsi", "remsi") and (operands[0] < 0 or operands[1] <= 0):
            return False
        if operation in ("shli", "shrsi") and not 0 <= operands[1] < 32:
            return False
        if operation not in _OPERATIONS:
            return False
        values[f"%{index}"] = int(_OPERATIONS[operation](*operands))
        if values[f"%{index}"] not in _INT32:
            return False
    return True
