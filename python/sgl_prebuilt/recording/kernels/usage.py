"""How a recorded kernel's source uses its arguments. Reads the text, and needs no Triton."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sgl_prebuilt.errors import RecordingError

#: Functions whose arguments, or whose keywords below, must be known at compile time.
_SHAPING = {
    *("arange", "zeros", "static_range", "static_assert", "reshape", "view", "broadcast_to"),
    *("constexpr", "multiple_of", "max_contiguous", "allocate_shared_memory", "topk", "histogram"),
}
_SHAPING_KEYWORDS = {"block_shape", "num_stages", "loop_unroll_factor"}
_SHAPING_POSITIONS = {"full": 0, "make_block_ptr": 4, "make_tensor_descriptor": 3}


@dataclass(frozen=True)
class Usage:
    arguments: list[str]
    constexprs: set[str]
    unused: set[str]
    #: Named as a stride, or only ever multiplied. Their alignment decides how wide a load is.
    strides: set[str]
    #: Those that seem to shape a tile. The compiler has the last word on that.
    tiles: set[str]
    has_product: bool


def usage_of(sources: Mapping[str, list[str]], name: str) -> Usage:
    try:
        function, _ = _parse(sources[name])
    except (SyntaxError, ValueError) as error:
        raise RecordingError(f"the source of {name} is no function: {error}") from None
    arguments = _arguments(function)
    parents = {child: node for node in _body(function) for child in ast.iter_child_nodes(node)}
    uses: dict[str, list[ast.AST]] = {argument.arg: [] for argument in arguments}
    for node in _body(function):
        if isinstance(node, ast.Name) and node.id in uses:
            uses[node.id].append(node)
    return Usage(
        list(uses),
        {a.arg for a in arguments if a.annotation and "constexpr" in ast.unparse(a.annotation)},
        {argument for argument, nodes in uses.items() if not nodes},
        {
            argument
            for argument, nodes in uses.items()
            if "stride" in argument.lower() or all(_is_factor(node, parents) for node in nodes)
        },
        _tiles(sources, name, frozenset()) & uses.keys(),
        any(isinstance(n, ast.Attribute) and n.attr.startswith("dot") for n in _body(function)),
    )


def _parse(lines: list[str]) -> tuple[ast.FunctionDef, dict[str, str]]:
    """The function, and the source of each function that it calls, by the name that it uses."""
    *header, function = ast.parse("\n".join(lines)).body
    if not isinstance(function, ast.FunctionDef):
        raise ValueError("it does not end with a def")
    callees = {
        ast.unparse(statement.targets[0]): ast.unparse(statement.value.value)
        for statement in header
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Attribute)
    }
    return function, callees


def _arguments(function: ast.FunctionDef) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def _body(function: ast.FunctionDef) -> Iterator[ast.AST]:
    return (node for statement in function.body for node in ast.walk(statement))


def _is_factor(node: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> bool:
    parent = parents.get(node)
    # Through `x[0]` and `x.to(tl.int64)`.
    while parent and node in (getattr(parent, "value", None), getattr(parent, "func", None)):
        node, parent = parent, parents.get(parent)
    return isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mult)


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _tiles(sources: Mapping[str, list[str]], name: str, callers: frozenset[str]) -> set[str]:
    function, callees = _parse(sources[name])
    if any("constexpr_function" in ast.unparse(node) for node in function.decorator_list):
        return {argument.arg for argument in _arguments(function)}
    shaping: list[ast.AST] = []
    for node in _body(function):
        if isinstance(node, ast.AnnAssign) and node.value:
            shaping.append(node.value)
        if not isinstance(node, ast.Call):
            continue
        called = ast.unparse(node.func)
        short = called.rpartition(".")[2]
        shaping += [k.value for k in node.keywords if k.arg in _SHAPING_KEYWORDS]
        if (callee := callees.get(called)) in sources.keys() - callers:
            inner = _tiles(sources, callee, callers | {name, callee})
            names = [argument.arg for argument in _arguments(_parse(sources[callee])[0])]
            given = [
                *zip(names, node.args, strict=False),
                *((k.arg, k.value) for k in node.keywords),
            ]
            shaping += [value for argument, value in given if argument in inner]
        elif short in _SHAPING:
            shaping += [*node.args, *node.keywords]
        elif (position := _SHAPING_POSITIONS.get(short)) is not None:
            shaping += node.args[position : position + 1]
    return {found for node in shaping for found in _names(node)}
