"""Lowers one Triton kernel for one target, in a process of its own with the toolchain's Triton.

Reads request.json in the current folder. Writes kernel.json there, and then <variant>.cubin
and <variant>.result for each variant in turn, up to the first that fails.
"""

import dataclasses
import importlib
import importlib.util
import json
import re
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompilationError, make_backend
from triton.runtime.errors import OutOfResources, PTXASError

from sgl_prebuilt.build.triton.conditions import Conditions
from sgl_prebuilt.build.triton.heuristics import rule_source
from sgl_prebuilt.build.triton.verdicts import REJECTED
from sgl_prebuilt.recording.kernels.ast_source import ast_source
from sgl_prebuilt.recording.kernels.parameters import Unsupported, expand

#: Options that Triton takes from its knobs alone, by the group that they are in.
KNOBS = {"fp32_default": "language", "allow_non_constexpr_globals": "compilation"}
MAX_TENSOR_MEMORY = 512


class Modules(dict[str, Any]):
    """A file's globals, behind which lie the modules that it could import."""

    def __missing__(self, name: str) -> Any:
        if importlib.util.find_spec(name) is None:
            raise KeyError(name)
        return importlib.import_module(name)


class Rejected(Exception):
    """The target cannot have this variant."""


class TargetDriver:
    """Triton's driver during the build: `tl.target_info` asks it which GPU is compiled for."""

    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)
        self.asked = False

    def get_current_target(self) -> Any:
        self.asked = True
        return self.target


def lower(function: Any, variant: dict[str, Any], driver: TargetDriver) -> dict[str, Any]:
    constants = variant["constants"]
    for name in variant["expressions"]:
        constants[name] = eval(constants[name], {}, Modules(function.__globals__))
    source = ast_source(function, variant)
    options = variant["options"]
    for knob, group in KNOBS.items():
        setattr(getattr(triton.knobs, group), knob, options.pop(knob, triton.knobs.env))
    try:
        parsed = make_backend(driver.target).parse_options(dict(options))
    except ValueError as error:
        raise Rejected(error) from None
    known = [field.name for field in dataclasses.fields(parsed)]
    if unknown := options.keys() - known:
        raise ValueError(f"Triton has no option {min(unknown)}; it has {', '.join(known)}")
    if variant["symbol"] is not None:
        function.repr = lambda _: variant["symbol"] or function.__name__

    driver.asked = False
    conditions = Conditions(integers(function, variant), variant["varied"])
    if variant["symbol"] is not None:  # it is a recorded one
        source.make_ir = partial(watch_first, conditions, source.make_ir)
    kernel = triton.compile(source, driver.target, options)
    metadata = kernel.metadata
    if (columns := getattr(metadata, "tmem_size", None) or 0) > MAX_TENSOR_MEMORY:
        raise Rejected(f"it needs {columns} of {MAX_TENSOR_MEMORY} columns of tensor memory")
    Path(f"{variant['name']}.cubin").write_bytes(kernel.asm["cubin"])
    if getattr(metadata, "profile_scratch_size", None):
        raise Unsupported("profiling scratch memory")
    params, descriptors = expand(variant["params"], metadata)
    return {
        "params": params,
        "descriptors": descriptors,
        "symbol": metadata.name,
        "constants": {name: as_constant(value) for name, value in constants.items()},
        "shared": metadata.shared,
        "threads": metadata.num_warps * 32,
        "scratch": metadata.global_scratch_size,
        "asks_target": driver.asked,
        "conditions": conditions.steps,
        "refusal": conditions.refusal,
    }


def integers(function: Any, variant: dict[str, Any]) -> dict[str, Any]:
    """Each argument's name if it is an i32, and None if not. For a tuple, a list of those."""
    names = {name for name, type_, _ in variant["params"] if type_ == "i32"}

    def named(name: str) -> Any:
        if (shape := variant["tuples"].get(name)) is None:
            return name if name in names else None
        count = shape if isinstance(shape, int) else len(shape)
        return [named(f"{name}.{index}") for index in range(count)]

    return {name: named(name) for name in function.arg_names}


def watch_first(conditions: Conditions, make_ir: Any, *args: Any) -> Any:
    """Watching renames functions, so the code comes from a second, undisturbed pass."""
    with conditions.watching():
        make_ir(*args)
    return make_ir(*args)


def load_function(source: Path, name: str) -> tuple[Any, list[tuple[str, str]]]:
    """The @triton.jit function, and the source of each heuristic around it."""
    sys.path[0] = str(source.parent)
    spec = importlib.util.spec_from_file_location(source.stem, source)
    if spec is None or spec.loader is None:
        sys.exit(f"{source} is no Python file: declare it as a CudaKernel")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(source.stem, module)
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    heuristics = []
    # The variants stand for an autotuner's configs.
    while isinstance(function, triton.runtime.Autotuner | triton.runtime.Heuristics):
        try:
            rules = getattr(function, "values", {})
            heuristics += [(argument, rule_source(argument, r)) for argument, r in rules.items()]
        except ValueError as error:
            sys.exit(f"{name}: {error}")
        function = function.fn
    if not isinstance(function, triton.JITFunction):
        found = [n for n, f in vars(module).items() if isinstance(f, triton.KernelInterface)]
        sys.exit(
            f"{source} has no @triton.jit function {name}; it has {', '.join(found) or 'none'}"
        )
    return function, heuristics


def as_constant(value: Any) -> Any:
    """What is no plain value goes into the manifest as its text, such as fp16."""
    value = value.value if isinstance(value, triton.language.constexpr) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    return re.sub(r"(<module '[\w.]+') from '[^']*'>", r"\1>", str(value))  # less its path


def describe(function: Any, source: Path) -> dict[str, Any]:
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    imported = [file for file in files if file and Path(file).is_file() and may_change(Path(file))]
    return {
        "arguments": function.arg_names,
        "defaults": {p.name: as_constant(p.default) for p in function.params if p.has_default},
        "inputs": [str(source), *imported],
    }


def may_change(file: Path) -> bool:
    # Outside a virtual environment, site-packages lies within the standard library's folder.
    standard = (
        file.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file.parts
    )
    tools = Path(triton.__file__).parent, Path(__file__).parents[2]
    return not standard and not any(map(file.is_relative_to, tools))


def causes(error: BaseException) -> list[BaseException]:
    """Triton chains an error for each call on the way to the fault, which comes last."""
    return [error, *(causes(error.__cause__) if error.__cause__ else ())]


def blames_the_code(error: BaseException) -> bool:
    if any(isinstance(cause, OSError | MemoryError) for cause in causes(error)):
        return False
    if isinstance(error, PTXASError):  # which is also raised when ptxas is killed, or cannot write
        return bool(re.search(r"ptxas .*(error +: |fatal +: .*Insufficient reg)", str(error)))
    from_a_pass = isinstance(error, RuntimeError) and "PassManager::run failed" in str(error)
    return from_a_pass or isinstance(error, CompilationError | OutOfResources | Rejected)


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    # Triton would hash its 500 MB library for a cache key, and the build does not use that cache.
    triton.runtime.cache.triton_key = lambda: triton.__version__
    driver = TargetDriver(request["capability"])
    triton.runtime.driver.set_active(driver)  # before the source's own import-time code asks
    source = Path(request["source"])
    function, heuristics = load_function(source, request["function"])
    Path("kernel.json").write_text(
        json.dumps(describe(function, source) | {"heuristics": heuristics})
    )
    for variant in request["variants"]:
        try:
            result = lower(function, variant, driver)
        except Unsupported as feature:
            result = {"unsupported": str(feature)}
        except Exception as error:
            lines = (f"{type(cause).__name__}: {cause}" for cause in causes(error))
            print(f"variant {variant['name']}:", *lines, sep="\n", file=sys.stderr)
            sys.exit(REJECTED if blames_the_code(error) else 1)
        Path(f"{variant['name']}.result").write_text(json.dumps(result))
