"""Uses a fast path only for inputs on which it has been checked to be bit-exact."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAX_SIGNATURES = 4096


class BitExactGuard(Generic[Arguments, Result]):
    """Calls `fused` for the signatures on which it has once matched `eager`, bit for bit.

    The first call with a signature runs both, and synchronises. One mismatch or error warns, and
    disables `fused` for the life of the guard. Inputs that `supports` rejects go to `eager`, and
    disable nothing. Neither function may change its arguments.

    A signature is each tensor's shape, strides, dtype, device and alignment, and every other
    argument, which must be hashable or a list of hashable values. Up to 4,096 are remembered.
    `eager` also runs under `torch.compile`, where a gradient is needed, and for an unverified
    signature while a graph is being captured.
    """

    def __init__(
        self,
        fused: Callable[Arguments, Result],
        eager: Callable[Arguments, Result],
        supports: Callable[Arguments, bool] | None = None,
    ) -> None:
        self._fused, self._eager, self._supports = fused, eager, supports
        self._verified: set[Hashable] = set()
        self._disabled = False

    @property
    def disabled(self) -> bool:
        return self._disabled

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._disabled or torch.compiler.is_compiling():
            return self._eager(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        signature = _signature((args, tuple(kwargs.items())), tensors), torch.is_autocast_enabled()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self._eager(*args, **kwargs)  # only the forward result is ever checked
        if signature in self._verified:
            return self._fused(*args, **kwargs)

        expected = self._eager(*args, **kwargs)
        if _capturing(tensors) or (self._supports and not self._supports(*args, **kwargs)):
            return expected
        try:
            fault = None if same_bits(self._fused(*args, **kwargs), expected) else "gave other bits"
        except Exception as error:
            fault = f"raised {error!r}"
        if fault is None:
            if len(self._verified) >= _MAX_SIGNATURES:
                self._verified.clear()
            self._verified.add(signature)
        elif not self._disabled:
            self._disabled = True
            name = getattr(self._fused, "__name__", "a fused path")
            shapes = [list(tensor.shape) for tensor in tensors]
            warnings.warn(f"{name} {fault} for {shapes}; it is now disabled", RuntimeWarning, 2)
        return expected


def _signature(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        # Alignment too, since torch chooses its own kernel by it.
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16
    if isinstance(value, tuple | list):
        return tuple([_signature(item, tensors) for item in value])
    if isinstance(value, torch.nn.Module) and torch.is_grad_enabled():
        tensors.extend(value.parameters())  # they may need gradients too
    return type(value).__name__, value


def _capturing(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()


def same_bits(actual: Any, expected: Any) -> bool:
    if isinstance(expected, tuple | list):
        return len(actual) == len(expected) and all(map(same_bits, actual, expected))
    if not isinstance(expected, torch.Tensor):
        return bool(actual == expected)
    if (actual.shape, actual.dtype, actual.device) != (
        expected.shape,
        expected.dtype,
        expected.device,
    ):
        return False
    return torch.equal(*(t.flatten().contiguous().view(torch.uint8) for t in (actual, expected)))
