"""Lowers one Triton kernel for one target. A script: it runs in the toolchain's own Triton.

Reads request.json in the current folder. Writes kernel.json there, and then <variant>.cubin and
<variant>.result for each variant in turn, up to the first that fails.
"""

import dataclasses
import importlib
import importlib.util
import json
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.errors import OutOfResources, PTXASError

#: Fields of Triton's metadata that call for something the launcher does not provide.
UNSUPPORTED = {
    "profile_scratch_size": "profiling scratch memory",
    "tensordesc_meta": "host-side tensor descriptors",
}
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
    types = {name: type_ for name, type_, _ in variant["params"]}
    check_arguments(function, list(types), constants)
    hints = {
        (function.arg_names.index(name),): [["tt.divisibility", divisor]]
        for name, _, divisor in variant["params"]
        if divisor > 1
    }
    signature = {p.name: triton_type(p, types.get(p.name, "constexpr")) for p in function.params}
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
    source = ASTSource(function, signature, constants, hints)
    kernel = triton.compile(source, driver.target, options)
    metadata = kernel.metadata
    if (columns := getattr(metadata, "tmem_size", None) or 0) > MAX_TENSOR_MEMORY:
        raise Rejected(f"it needs {columns} of {MAX_TENSOR_MEMORY} columns of tensor memory")
    Path(f"{variant['name']}.cubin").write_bytes(kernel.asm["cubin"])
    needs = [feature for field, feature in UNSUPPORTED.items() if getattr(metadata, field, None)]
    return {
        "unsupported": " and ".join(needs),
        "symbol": metadata.name,
        "constants": {name: as_constant(value) for name, value in constants.items()},
        "shared": metadata.shared,
        "threads": metadata.num_warps * 32,
        "scratch": metadata.global_scratch_size,
        "asks_target": driver.asked,
    }


def triton_type(param: Any, type_: str) -> str:
    """As the JIT spells it: a pointer is const only if the kernel's own annotation says so."""
    const = param.is_const or str(param.annotation_type).startswith("*k")
    return type_.replace("*", "*k") if const else type_


def check_arguments(function: Any, params: list[str], constants: dict[str, Any]) -> None:
    expected = [name for name in function.arg_names if name not in constants]
    if params != expected or not set(constants) <= set(function.arg_names):
        raise ValueError(
            f"the kernel takes ({', '.join(function.arg_names)}), but the variant gives the "
            f"parameters ({', '.join(params)}) and the constants ({', '.join(constants)}). "
            "Give each argument once, and the parameters in the kernel's order."
        )
    for param in function.params:
        if param.is_constexpr and param.name in params:
            raise ValueError(f"{param.name} is a tl.constexpr: move it to the constants")


def load_function(source: Path, name: str) -> Any:
    sys.path[0] = str(source.parent)
    spec = importlib.util.spec_from_file_location(source.stem, source)
    if spec is None or spec.loader is None:
        sys.exit(f"{source} is no Python file: declare it as a CudaKernel")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(source.stem, module)
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    while isinstance(function, triton.runtime.Autotuner):
        function = function.fn  # the variants stand for its configs
    if isinstance(function, triton.runtime.Heuristics):
        sys.exit(
            f"{name} uses @triton.heuristics, which a pack cannot provide. Remove it, and pass "
            f"{', '.join(function.values)} at the launch."
        )
    if not isinstance(function, triton.JITFunction):
        found = [n for n, f in vars(module).items() if isinstance(f, triton.KernelInterface)]
        sys.exit(
            f"{source} has no @triton.jit function {name}; it has {', '.join(found) or 'none'}"
        )
    if function.is_gluon():
        sys.exit(f"{name} is written in Gluon, which a pack cannot provide")
    return function


def as_constant(value: Any) -> Any:
    """What is no plain value goes into the manifest as its text, such as fp16."""
    value = value.value if isinstance(value, triton.language.constexpr) else value
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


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
    return not standard and not file.is_relative_to(Path(triton.__file__).parent)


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
    driver = TargetDriver(request["capability"])
    triton.runtime.driver.set_active(driver)  # before the source's own import-time code asks
    source = Path(request["source"])
    function = load_function(source, request["function"])
    Path("kernel.json").write_text(json.dumps(describe(function, source)))
    for variant in request["variants"]:
        try:
            result = lower(function, variant, driver)
        except Exception as error:
            lines = (f"{type(cause).__name__}: {cause}" for cause in causes(error))
            print(f"variant {variant['name']}:", *lines, sep="\n", file=sys.stderr)
            sys.exit(request["rejected_status"] if blames_the_code(error) else 1)
        Path(f"{variant['name']}.result").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
