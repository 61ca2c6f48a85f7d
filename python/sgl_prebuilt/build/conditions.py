"""When a constexpr may be passed at run time: the arithmetic on it, read from Triton's IR.

Triton works out an expression of constexprs in Python, with unbounded integers, floor division and
doubles. At run time it has 32 bits, and rounds towards zero. The two agree as long as no step
overflows and no division is of a negative number, which recording/triton/fit.py checks at a launch.
"""

import re
from collections.abc import Mapping

#: [operation, operand, ...]. An operand is a number, a constexpr's name, or "%n" for step n.
Step = list[str | int]

_OPERATIONS = {
    *("addi", "subi", "muli", "shli", "shrsi", "andi", "ori", "xori", "minsi", "maxsi"),
    *("divsi", "remsi", "cmpi", "select", "extsi"),
}
_VALUE = r"%[\w$.-]+"
_LINE = re.compile(rf"\s*(?:({_VALUE})(?::\d+)? = )?\"?([\w.]+)\"?(.*)")


class NotANumber(Exception):
    """The constexpr is used in a way that a run-time integer would not reproduce."""


def conditions(ttir: str, positions: Mapping[str, int]) -> list[Step]:
    """`positions` says which of the compiled kernel's parameters each such constexpr is."""
    header, _, body = ttir[ttir.index("tt.func public") :].partition("\n")
    arguments = re.findall(rf"({_VALUE}): ", header)
    #: What depends on constexprs alone: known operands, and values that have become floats.
    known: dict[str, str | int] = {arguments[at]: name for name, at in positions.items()}
    floats: dict[str, bool] = {}  # true if it comes from a varied constexpr
    #: What comes from a varied constexpr, as a scalar or splat; and what was widened from 16 bits.
    spread: set[str] = set(known)
    narrow: set[str] = set()
    steps: list[Step] = []
    for line in body.splitlines():
        if not (match := _LINE.match(line)):
            continue
        result, name, rest = match[1] or "", match[2].rpartition(".")[2], match[3]
        text, _, types = rest.partition(" loc(")[0].partition(" : ")
        operands = re.findall(_VALUE, text)
        # A name may be used again in another region.
        for table in (known, floats):
            table.pop(result, None)
        spread, narrow = spread - {result}, narrow - {result}
        varied = [o for o in operands if o in spread]
        if name == "constant":
            if re.fullmatch(r"-?\d+|true|false", text := text.strip()):
                known[result] = {"true": 1, "false": 0}[text] if text.isalpha() else int(text)
            elif not text.startswith("dense"):
                floats[result] = False
        elif name in ("extsi", "extui") and re.search(r"i(8|16)\b.* to ", types):
            narrow.add(result)
        elif varied and narrow.intersection(operands):
            raise NotANumber("it meets an integer of 8 or 16 bits, whose type it would change")
        elif varied and name == "call":
            raise NotANumber("it is passed to a function that is not inlined")
        elif varied and name == "splat":
            spread.add(result)
        elif varied and all(operand in known for operand in operands):
            if name in _OPERATIONS:
                operation = text.split(",")[0].strip() if name == "cmpi" else name
                steps.append([operation, *(known[operand] for operand in operands)])
                known[result] = f"%{len(steps) - 1}"
                spread.add(result)
            elif name == "sitofp":
                floats[result] = True
        elif (
            match[2].startswith(("arith.", "math."))
            and not name.startswith(("ext", "trunc"))
            and all(operand in floats for operand in operands)
            and any(floats[operand] for operand in operands)
        ):
            raise NotANumber("floating-point arithmetic is done on it at compile time")
    return steps
