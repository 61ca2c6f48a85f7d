"""Lowers one Triton kernel for one target. A script: it runs in the toolchain's own Triton.

Reads request.json in the current folder; writes <variant>.cubin and result.json there.
"""

import importlib
import json
import sys
import sysconfig
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

#: Fields of Triton's metadata that call for something the launcher does not provide.
UNSUPPORTED = {
    "global_scratch_size": "global scratch memory (device-side tensor descriptors)",
    "profile_scratch_size": "profiling scratch memory",
    "launch_cooperative_grid": "a cooperative launch",
    "tensordesc_meta": "host-side tensor descriptors",
}


def lower(function: Any, variant: dict[str, Any], capability: int) -> dict[str, Any]:
    constants = variant["constants"]
    types = {name: type_ for name, type_, _ in variant["params"]}
    expected = [name for name in function.arg_names if name not in constants]
    if list(types) != expected or not set(constants) <= set(function.arg_names):
        sys.exit(
            f"{variant['name']}: the kernel takes ({', '.join(function.arg_names)}), but the "
            f"variant gives the parameters ({', '.join(types)}) and the constants "
            f"({', '.join(constants)})"
        )
    hints = {
        (function.arg_names.index(name),): [["tt.divisibility", divisor]]
        for name, _, divisor in variant["params"]
        if divisor > 1
    }
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    kernel = triton.compile(
        ASTSource(function, signature, constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options=variant["options"],
    )
    for field, feature in UNSUPPORTED.items():
        if getattr(kernel.metadata, field, None):
            sys.exit(f"{variant['name']}: it needs {feature}, which a pack cannot provide")
    Path(f"{variant['name']}.cubin").write_bytes(kernel.asm["cubin"])
    return {
        "symbol": kernel.metadata.name,
        "shared": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * 32,
    }


def imported_sources() -> list[str]:
    libraries = (Path(triton.__file__).parent, Path(sysconfig.get_path("stdlib")))
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    return [
        file
        for file in files
        if file and Path(file).is_file() and not any(map(Path(file).is_relative_to, libraries))
    ]


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    source = Path(request["source"])
    sys.path[0] = str(source.parent)
    function = getattr(importlib.import_module(source.stem), request["function"], None)
    if not isinstance(function, triton.JITFunction):
        sys.exit(f"{source} has no @triton.jit function {request['function']}")
    results = {v["name"]: lower(function, v, request["capability"]) for v in request["variants"]}
    Path("result.json").write_text(json.dumps({"variants": results, "inputs": imported_sources()}))


if __name__ == "__main__":
    main()
