"""Turns one declaration into an op: its fast path, CPU path, torch.ops entry and fake.

At bottom every op is a *primitive* that writes into tensors it is given and returns nothing. The
public function allocates any result and calls it.
"""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from sgl_prebuilt import _launcher
from sgl_prebuilt.errors import Error
from sgl_prebuilt.runtime.contract import Contract, Spec
from sgl_prebuilt.runtime.device import installed_device
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.signature import Parameter, parameters_of, schema
from sgl_prebuilt.runtime.tensors import PLAIN_TYPES, layout_of

_LIBRARY = torch.library.Library("sgl_prebuilt", "DEF")
#: A tensor among an op's `arguments`: itself in the reference, and a Layout in a check or a plan.
Operand = Any


def declare(
    public: Callable[..., object],
    tensors: Mapping[str, Spec],
    *,
    plan: Callable[..., Plan],
    reference: Callable[..., None],
    check: Callable[..., None] | None = None,
    arguments: Callable[..., object] | None = None,
) -> Callable[..., None]:
    """Registers `torch.ops.sgl_prebuilt.<public's name>`, and returns its primitive.

    The primitive takes `public`'s arguments by position (see `Parameter.in_primitive`), and then
    each of `tensors` that `public` does not have. `check` and `plan` (after a Planner) get these
    with a Layout for each tensor; `check` raises ValueError for what `tensors` cannot express.
    `reference` gets the tensors themselves, and is what runs on the CPU.

    With `arguments`, a NamedTuple with a field for each, all three get them as that one value.
    """
    if arguments:
        plan, reference = _bundling(plan, arguments, 1), _bundling(reference, arguments)
        check = check and _bundling(check, arguments)
    op = _Op(public, tensors, plan, reference, check)
    launch, detour, through_torch = op.launch, op.detour, op.overload

    def primitive(*arguments: Any) -> None:
        if is_dynamo_compiling():
            through_torch(*arguments)
        elif not launch(*arguments):
            detour(arguments)

    return primitive


def _bundling(
    function: Callable[..., Any], bundle: Callable[..., object], leading: int = 0
) -> Callable[..., Any]:
    return lambda *values: function(*values[:leading], bundle(*values[leading:]))


class _Op:
    def __init__(
        self,
        public: Callable[..., object],
        tensors: Mapping[str, Spec],
        plan: Callable[..., Plan],
        reference: Callable[..., None],
        check: Callable[..., None] | None,
    ) -> None:
        self._name = public.__name__
        self._plan, self._reference, self._extra_check = plan, reference, check
        declared = parameters_of(public)
        names = [parameter.name for parameter in declared]
        extra = [Parameter(name, torch.Tensor) for name in tensors if name not in names]
        self._parameters = [part for p in declared + extra for part in p.in_primitive()]
        self._contract = Contract([p.name for p in self._parameters], tensors)
        self.launch = _launcher.make_dispatcher(
            "".join(parameter.kind for parameter in self._parameters), self._make_plan
        )
        self.overload = self._register(public, {n for n, spec in tensors.items() if spec.written})

    def detour(self, arguments: Sequence[Any]) -> None:
        """For whatever the launcher declines: CPU tensors, subclasses, loose types, mistakes."""
        arguments = self._coerced(arguments)
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if all(type(tensor) in PLAIN_TYPES and not tensor.is_meta for tensor in tensors):
            self._run(*arguments)
        elif not self.launch(*arguments):
            self._check_tensors(*arguments)
            self.overload(*arguments)

    def _register(self, public: Callable[..., object], written: set[str]) -> Any:
        declared = parameters_of(public)
        results = inspect.signature(public).return_annotation
        if results is None:
            primitive, parameters = self._name, declared
        else:
            # The op as users call it decomposes into allocations and the overload `into`.
            primitive, parameters = f"{self._name}.into", self._parameters
            _define_allocating(public, declared, len(typing.get_args(results)) or 1)

        def completing(function: Callable[..., None]) -> Callable[..., None]:
            # torch leaves out trailing arguments that are at their defaults.
            defaults = [parameter.default for parameter in parameters]
            return lambda *values: function(*values, *defaults[len(values) :])

        _LIBRARY.define(f"{primitive}({schema(parameters, written)}) -> ()")
        _LIBRARY.impl(primitive, completing(self._run), "CompositeExplicitAutograd")
        # Fake tensors use the Meta kernel too. register_fake would cost each import a stack walk.
        _LIBRARY.impl(primitive, completing(self._fake), "Meta")
        packet = getattr(torch.ops.sgl_prebuilt, self._name)
        return packet.default if results is None else packet.into

    def _run(self, *arguments: Any) -> None:
        if self.launch(*arguments):
            return
        device = self._check_tensors(*arguments)
        # Whatever subclass a tensor has, by now it has declined to handle this op itself.
        plain = [_plain(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        if device.type == "cpu":
            with torch.no_grad():
                self._reference(*plain)
        elif device.type != "cuda":
            raise ValueError(
                f"{self._name}: tensors must be on a CUDA device or the CPU, got {device}"
            )
        elif not self.launch(*plain):
            raise TypeError(f"{self._name}: a tensor has no memory of its own (is it inside vmap?)")

    def _fake(self, *arguments: Any) -> None:
        self._check_tensors(*arguments)

    def _make_plan(self, ordinal: int, arguments: tuple[Any, ...]) -> tuple[Plan, int]:
        try:
            self._contract.check(arguments)
            if self._extra_check:
                self._extra_check(*arguments)
            planner = Planner(installed_device(ordinal))
            return self._plan(planner, *arguments), planner.scratch_bytes
        except (TypeError, ValueError, Error) as error:
            self._blame(error)

    def _coerced(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            return [p.coerce(value) for p, value in zip(self._parameters, arguments, strict=True)]
        except (TypeError, ValueError) as error:
            self._blame(error)

    def _check_tensors(self, *arguments: Any) -> torch.device:
        """Checks tensors that the launcher has not described, and returns their one device."""
        layouts = list(arguments)
        devices: dict[torch.device, str] = {}
        for position, value in enumerate(arguments):
            if isinstance(value, torch.Tensor):
                layouts[position] = layout_of(value, position)
                devices.setdefault(value.device, self._parameters[position].name)
        try:
            if len(devices) > 1:
                found = " and ".join(f"{name} on {device}" for device, name in devices.items())
                raise ValueError(f"tensors must be on one device, got {found}")
            self._contract.check(layouts)
            if self._extra_check:
                self._extra_check(*layouts)
        except (TypeError, ValueError) as error:
            self._blame(error)
        return next(iter(devices))

    def _blame(self, error: Exception) -> NoReturn:
        raise type(error)(f"{self._name}: {error}") from None


def _define_allocating(
    public: Callable[..., object], declared: list[Parameter], results: int
) -> None:
    inputs = [parameter for parameter in declared if parameter.name != "out"]
    overloads = {public.__name__: inputs}
    if any(parameter.scalar for parameter in inputs):
        overloads[f"{public.__name__}.scalar"] = [
            p._replace(type=p.scalar or p.type) for p in inputs
        ]

    def decompose(*values: Any) -> object:
        return public(**{p.name: value for p, value in zip(inputs, values, strict=False)})

    for name, parameters in overloads.items():
        _LIBRARY.define(f"{name}({schema(parameters, ())}) -> ({', '.join(['Tensor'] * results)})")
        _LIBRARY.impl(name, decompose, "CompositeImplicitAutograd")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) in PLAIN_TYPES else tensor.as_subclass(torch.Tensor)
