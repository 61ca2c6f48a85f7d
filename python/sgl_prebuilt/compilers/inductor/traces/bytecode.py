"""The shortcut past Dynamo: the bytecode that it wrote for a call, and the entry that this calls.

It is made only for a trace with one graph, no graph break and no backward pass, all of whose guards
can be compared. Dynamo's own guards are then built on the live objects, as after tracing.
"""

import dis
import enum
import json
import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, guards
from torch._dynamo.bytecode_transformation import unique_id
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.package import SerializedCode
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import CleanupHook, CleanupManager, orig_code_map
from torch._guards import Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper
from torch.utils._ordered_set import OrderedSet

from sgl_prebuilt._shared.releases import release_of
from sgl_prebuilt.capture.values import opaque, outline
from sgl_prebuilt.compilers.inductor.state import TESTED
from sgl_prebuilt.compilers.inductor.traces import conditions
from sgl_prebuilt.compilers.inductor.traces.conditions import BUILTINS, UNKNOWN, Check, Sizes
from sgl_prebuilt.compilers.inductor.traces.texts import Texts
from sgl_prebuilt.errors import UnsupportedError

_COMPILED = "__compiled_fn"
_PRIORITIES = "torch's setting sdp_priority_order"
_OBSTACLE, _LIVE = "obstacle", "its code refers to live objects"
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, type, enum.Enum)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
#: Dynamo reads or calls these as it traces, and guards nothing.
_FOLDED = frozenset(
    "__annotations__ __doc__ _base _is_view _version dir find_spec is_pinned is_shared "  # noqa: SIM905
    "storage untyped_storage".split()
)
#: It guards no global of the standard library either. These modules have none that changes.
_STATELESS = frozenset(
    "_collections_abc _weakrefset abc builtins collections contextlib copy copyreg dataclasses "  # noqa: SIM905
    "enum functools inspect itertools math numbers operator types typing weakref".split()
)


class Call(NamedTuple):
    """Arguments of Dynamo's `_compile`."""

    code: CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    builtins: dict[str, Any]
    compiler_fn: Any
    one_graph: bool
    export: bool
    hooks: Any
    package: Any
    compile_id: Any


class Outputs(NamedTuple):
    """Of Dynamo's OutputGraph."""

    installed: set[str]
    #: The names of the guards that guard no value, and the dicts whose order is guarded.
    ambient: list[tuple[Source, str]]
    ordered: list[Source]
    is_plain: bool
    #: The modules that it has read globals of.
    modules: set[str]

    @classmethod
    def of(cls, output: Any, guarded: Iterable[Any]) -> "Outputs":
        """`guarded` are the values of its guards."""
        kinds = ((guard.originating_source, guard.create_fn_name()) for guard in output.guards)
        return cls(
            set(output.installed_globals),
            sorted((pair for pair in kinds if pair[1] in conditions.AMBIENT), key=lambda p: p[1]),
            sorted(output.guard_on_key_order, key=lambda source: source.name),
            not (
                output.aotautograd_guards
                or output.shape_env.specializations
                or getattr(output, "torch_function_subclass_inlined", False)
            ),
            set(output.import_sources.values())
            | {
                "os"
                for value in guarded
                if any(value is each for each in (os, os.environ, os.getenv))
            },
        )


class _Saved(NamedTuple):
    code: SerializedCode
    facts: dict[str, str]
    #: The key of AOTAutograd's entry, and the guards that tell it from others with that key.
    entry: tuple[str, str | None]
    ambient: list[tuple[Source, str]]
    ordered: list[Source]


def facts_of(call: Call) -> dict[str, str]:
    """All that decides the trace and its graph's code, besides the guarded values and the files."""
    if release_of(torch.__version__) > TESTED["torch"][1]:  # each leaves other things unguarded
        return {_OBSTACLE: "this release of torch is untested"}
    backend = _backend(call)
    is_special = (
        call.export or call.package or call.hooks.guard_filter_fn or call.hooks.guard_export_fn
    )
    if type(backend) is not torch._TorchCompileInductorWrapper or is_special:
        return {_OBSTACLE: "it has another backend or other guards than the default"}
    if convert_frame._bytecode_hooks or torch._C._are_functorch_transforms_active():
        return {_OBSTACLE: "a hook or a transform is active"}
    if torch.fx.traceback.current_meta.get("custom"):
        return {_OBSTACLE: "its graph is annotated"}
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {_OBSTACLE: "it could depend on the process groups"}
    import_module("torch._inductor.compile_fx")  # which starts Inductor's adapter
    from sgl_prebuilt.compilers.inductor import keys

    with torch._inductor.config.patch(backend.config):
        if torch._inductor.config.triton.cudagraphs:
            return {_OBSTACLE: "it uses CUDA graphs"}
        facts = keys.facts_without_a_graph()
    gap = keys.Key({}, facts).gap
    return {_OBSTACLE: gap} if gap else facts | _of_dynamo(call)


def saved(
    code: CodeType, tracing: Any, outputs: Outputs, checks: list[Check], facts: dict[str, str]
) -> bytes:
    """Raises UnsupportedError, with the reason, if Dynamo has to trace it at each start."""
    others = [name for name in outputs.installed if conditions.renamed(name) == name]
    unknown = next((check for check in checks if check.digest == UNKNOWN), None)
    tops = {name.partition(".")[0] for name in outputs.modules}
    compared = _STATELESS | ({"os"} if tracing.variables else set())
    stateful = sorted(tops & sys.stdlib_module_names - compared)
    folded = sorted(_FOLDED.intersection(name for c in tracing.codes for name in c.co_names))
    for obstacle in (
        stateful and f"it uses the module {stateful[0]}",
        facts.get(_OBSTACLE) or tracing.obstacle,
        any(name.startswith("__resume") for name in others) and "it has a graph break",
        len(tracing.entries) != 1 and "it has a backward pass, or calls code that is not torch's",
        unknown and f"{conditions.renamed(unknown.source.name) or unknown.kind} cannot be compared",
        (len(others) != 1 or not outputs.is_plain) and _LIVE,
        folded and f"it uses {folded[0]}",
        any(map(_orders_a_set, set(tracing.codes))) and "it depends on the order of a set",
    ):
        if obstacle:
            raise UnsupportedError(obstacle)
    stored = SerializedCode.from_code_object(_portable(code))
    if Texts(tracing.codes, checks).are_computed(stored.co_consts):
        raise UnsupportedError("it has computed a text, which may be private")
    (entry,) = tracing.entries.items()
    return conditions.pickled(_Saved(stored, facts, entry, outputs.ambient, outputs.ordered))


def load(data: bytes, sizes: Sizes, checks: list[Check], call: Call) -> Any:
    """What `_compile` would return, or None if a fact differs. The checks have passed."""
    stored = _Saved(*pickle.loads(data))
    if _after_attention(facts_of(call), stored.facts) != stored.facts:
        return None
    from sgl_prebuilt.compilers.inductor import entries

    manager = _guards(stored, sizes, checks, call)
    if not manager.check(call.locals):
        return None
    with torch._inductor.config.patch(_backend(call).config):
        if not (function := entries.load(*stored.entry)):
            return None
    name = unique_id(_COMPILED, with_uuid=True)
    code = SerializedCode.to_code_object(stored.code)
    code = code.replace(
        co_names=tuple(name if old == _COMPILED else old for old in code.co_names),
        co_filename=call.code.co_filename,
    )
    hidden = torch._dynamo.disable(function, reason="do not trace Dynamo-compiled graph")
    CleanupManager.instance[code] = [CleanupHook.create(call.globals, name, hidden)]
    orig_code_map[code] = call.code
    convert_frame.output_codes.add(code)
    label = f"Torch-Compiled Region: {call.compile_id}"
    return wrap_guarded_code(GuardedCode(code, manager, call.compile_id, label))


def _after_attention(facts: dict[str, str], recorded: dict[str, str]) -> dict[str, str]:
    """On Hopper, torch reorders its attention backends when it first chooses among them.

    If the recorded trace came after that, and nothing else differs, it is made to choose now.
    """
    differing = {name for name, _ in facts.items() ^ recorded.items()}
    if differing != {_PRIORITIES} or not torch.cuda.is_initialized():
        return facts
    from sgl_prebuilt.compilers.inductor.settings import settings

    query = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="cuda")
    torch._fused_sdp_choice(query, query, query)
    return facts | {_PRIORITIES: settings()[_PRIORITIES]}


def _guards(stored: _Saved, sizes: Sizes, checks: list[Check], call: Call) -> Any:
    builder = guards.GuardBuilder
    ambient = (Guard(source, getattr(builder, kind)) for source, kind in stored.ambient)
    dynamos = (check for check in checks if check.kind != conditions.LOOKUP)
    known = OutputGraphGuardsState(
        local_scope=call.locals,
        global_scope=call.globals,
        torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),
        guard_on_key_order=set(stored.ordered),
        input_source_to_sizes_strides={
            source: {"size": size, "stride": stride} for source, size, stride in sizes.layouts
        },
        dual_level=torch.autograd.forward_ad._current_level,
        functorch_layers=[],
        current_device=torch.utils._device.CURRENT_DEVICE,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=GuardsSet(OrderedSet([*ambient, *map(conditions.guard_of, dynamos)])),
        _aotautograd_guards=[],
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=BUILTINS,
    )
    of_shapes = _ShapeGuardsHelper(sizes.guards)
    return guards.CheckFunctionManager(
        call.code,
        OutputGraphCommon(known),
        guard_fail_fn=call.hooks.guard_fail_fn,
        shape_code_parts=guards.ShapeCodeParts(of_shapes, of_shapes, None, True, []),
    ).guard_manager


def _backend(call: Call) -> Any:
    backend = call.compiler_fn
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def _of_dynamo(call: Call) -> dict[str, str]:
    """What it reads with no guard, or with one that compares the process with itself."""
    config: Any = torch._dynamo.config
    tables = {
        name: getattr(config, name)
        for name, entry in config._config.items()
        if isinstance(entry.default, set | dict | list)
    }
    process = json.loads(str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__()))
    process.pop("num_threads", None)  # which only a graph with C++ code depends on
    hooks = vars(sys.modules["torch.nn.modules.module"]).items()
    return {
        "Dynamo's tables": opaque(outline(tables, 3)),
        "the global state": opaque(repr([process, torch.autograd.forward_ad._current_level])),
        "the global hooks": repr(
            [
                n
                for n, found in hooks
                if n.endswith("_hooks") and found and isinstance(found, Mapping)
            ]
        ),
        "the saved tensors' hooks": str(
            bool(torch._C._autograd._top_saved_tensors_default_hooks(True))
        ),
        "the modes": opaque(outline(tuple(torch.overrides._get_current_function_mode_stack()))),
        "the device": str(torch.cuda.current_device()) if torch.cuda.is_available() else "none",
        "fullgraph": str(call.one_graph),
    }


def _orders_a_set(code: CodeType) -> bool:
    """That of a set of texts differs between processes."""
    if not any(type(constant) is frozenset for constant in code.co_consts):
        return False
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(
        type(step.argval) is frozenset and following.opname != "CONTAINS_OP"
        for step, following in pairwise(steps)
    )


def _portable(code: CodeType) -> CodeType:
    """Without its path, and without the constants that it never loads, such as a docstring."""
    used = {step.arg for step in dis.get_instructions(code) if step.opcode in dis.hasconst}
    constants = tuple(c if index in used else None for index, c in enumerate(code.co_consts))
    if not _is_constant(constants):
        raise UnsupportedError(_LIVE)
    names = (_COMPILED if n.startswith(_COMPILED) else conditions.renamed(n) for n in code.co_names)
    return code.replace(co_consts=constants, co_names=tuple(names), co_filename="")


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)
