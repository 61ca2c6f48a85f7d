"""What Triton would compile for a launch, worked out by its own binder and with no compiler."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from sgl_prebuilt.pack.manifest import POINTEE_TYPES, SCALAR_BITS
from sgl_prebuilt.recording.lockfile import Launch
from sgl_prebuilt.recording.sources import Inexpressible, Sources, function_name

_ALWAYS_STATED = ("num_warps", "num_stages", "enable_fp_fusion")
_UNSUPPORTED_OPTIONS = {
    "num_ctas": "thread block clusters (num_ctas > 1)",
    "launch_cooperative_grid": "a cooperative launch",
    "extern_libs": "external libraries (extern_libs)",
    "ir_override": "an IR override",
    "instrumentation_mode": "instrumentation",
}


class Specialised(NamedTuple):
    launch: Launch
    #: Of the functions among its constants.
    files: dict[str, list[str]]


class Specialiser:
    def __init__(self, function: Any) -> None:
        self._function = function
        # Neither the binder nor the options that a launch states depend on the target.
        self._backend = make_backend(GPUTarget("cuda", 90, 32))
        self._binder = create_function_from_signature(
            function.signature, function.params, self._backend
        )
        self._unsupported = ""
        sources = Sources()
        try:
            self.source = sources.add(function)
        except Inexpressible as error:
            self._unsupported = str(error)
            self.source = sources.add_lines(function, [f"# {error}", *function.src.split("\n")])
        self.name = function_name(function)
        self.starred = any(
            p.kind is p.VAR_POSITIONAL for p in function.signature.parameters.values()
        )
        self.files = sources.files
        self.bindings = sources.bindings

    def is_current(self) -> bool:
        """False once the program has rebound something that the source reads."""
        for scope, name, value in self.bindings:  # noqa: SIM110 (runs at every launch)
            if scope.get(name) is not value:
                return False
        return True

    def specialise(self, given: dict[str, Any]) -> Specialised:
        """`given` has the arguments by name, and the options."""
        if self.starred:
            return Specialised(Launch("", {}, {}, "a kernel with *args"), {})
        bound, kinds, options = self._binder(**given)
        sources, params, constants = Sources(), [], {}
        try:
            for (name, value), (kind, hint) in zip(bound.items(), kinds, strict=True):
                if kind == "constexpr":
                    constants[name] = _constant(value, sources)
                else:
                    params.append(f"{name}: {_type(kind)}{' % 16' if hint == 'D' else ''}")
            launch = Launch(", ".join(params), constants, self._options(options), self._unsupported)
        except Inexpressible as error:
            return Specialised(Launch("", {}, {}, self._unsupported or str(error)), {})
        return Specialised(launch, sources.files)

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        knobs = triton.knobs
        given["debug"] = given.get("debug", self._function.debug) or knobs.runtime.debug
        given["instrumentation_mode"] = knobs.compilation.instrumentation_mode
        resolved = vars(self._backend.parse_options(dict(given)))
        if unknown := given.keys() - resolved.keys():
            raise KeyError(f"Keyword argument {min(unknown)} was specified but unrecognised")
        usual = {**vars(self._backend.parse_options({})), "ptx_options": None}
        options = {k: v for k, v in resolved.items() if k in _ALWAYS_STATED or v != usual[k]}
        for name, value in options.items():
            if name in _UNSUPPORTED_OPTIONS or not isinstance(value, int | str):
                raise Inexpressible(_UNSUPPORTED_OPTIONS.get(name, f"the option {name}"))
        from_knobs = {
            "fp32_default": knobs.language.fp32_default,
            "allow_non_constexpr_globals": knobs.compilation.allow_non_constexpr_globals,
        }
        return options | {name: value for name, value in from_knobs.items() if value}


def _constant(value: Any, sources: Sources) -> Any:
    while isinstance(value, tl.constexpr):
        value = value.value
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        value = float(value)  # NumPy's is a subclass
        if math.isfinite(value):
            return value
    return {"expression": sources.expression(value, set())}


def _type(kind: Any) -> str:
    if not isinstance(kind, str):
        raise Inexpressible("a tuple as a run-time argument")
    if kind.startswith(("tensordesc", "nvTmaDesc")):
        raise Inexpressible("host-side tensor descriptors")
    plain = kind.replace("*k", "*")
    if plain not in SCALAR_BITS and not (plain[0] == "*" and plain[1:] in POINTEE_TYPES):
        raise Inexpressible(f"an argument of type {kind}")
    return kind.replace("*k", "*const ")
