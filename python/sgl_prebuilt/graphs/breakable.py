"""Breakable CUDA graphs: one for each signature of a function, up to a count and memory limit."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from sgl_prebuilt.graphs.capture import Capture, Diverged, is_capturing, require_plain

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAX_REMEMBERED = 4096


class _Graph(NamedTuple):
    capture: Capture
    inputs: list[Tensor]
    outputs: list[Any]
    structure: Any

    def write_back(self, arguments: list[Tensor]) -> None:
        # Copy all of them: torch cannot tell which ones a custom kernel has written to.
        with torch.inference_mode():
            for tensor, buffer in zip(arguments, self.inputs, strict=True):
                expanded = any(
                    n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
                )
                if not expanded:
                    tensor.data.copy_(buffer)  # through .data, so autograd's version is unchanged

    def results(self) -> Any:
        # Copies, since any replay may overwrite the pool.
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in self.outputs]
        return pytree.tree_unflatten(leaves, self.structure)


class BreakableGraph(Generic[Arguments, Result]):
    """Calls `function` through CUDA graphs, which break at each `eager_break`.

    A signature runs eagerly at its first call, is captured at its second, and replays after that.
    `read_only` promises that the function changes none of its arguments.
    `device` is needed only if no argument is a CUDA tensor.

    A signature includes the grad and autocast modes. Arguments and results may be nested in tuples,
    lists and dicts. Arguments are copied in and results are copied out, so threads and streams may
    share an instance. No graph is evicted, but a capture that exceeds `max_bytes` is abandoned, and
    the other graphs are captured again.

    A call runs eagerly, with no warning, if it has a CPU tensor or an unhashable argument, needs a
    gradient, has arguments that share memory without `read_only`, or is inside another capture or
    `torch.compile`. A signature warns once and stays eager if its capture fails, or if a marked
    function returns another shape, dtype or plain value than it did at capture.
    """

    def __init__(
        self,
        function: Callable[Arguments, Result],
        *,
        max_graphs: int = 16,
        max_bytes: int = 4 * 2**30,
        read_only: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        for name, limit in (("max_graphs", max_graphs), ("max_bytes", max_bytes)):
            if type(limit) is not int or limit < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, got {limit!r}")
        self._function, self._max_graphs, self._max_bytes = function, max_graphs, max_bytes
        self._read_only = read_only
        self._device = None if device is None else torch.device(device)
        self._graphs: dict[Hashable, _Graph] = {}
        # By thread, since cuBLAS and cuDNN set themselves up for each, and cannot while capturing.
        self._warmed: set[tuple[Hashable, int]] = set()
        self._refused: set[Hashable] = set()
        self._pool: Any = None
        self._bytes = 0
        self._last_stream: torch.cuda.Stream | None = None
        self._lock = threading.RLock()
        self._busy = False

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    @property
    def memory_bytes(self) -> int:
        """The device memory that the graphs hold."""
        return self._bytes

    def reset(self) -> None:
        """Drops every graph, as is needed once tensors that the function reads have moved."""
        with self._lock:
            self._drop_graphs()
            self._warmed.clear()
            self._refused.clear()

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return self._function(*args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        device = self._device_for(tensors)
        signature = None if device is None else _signature(leaves, structure, device)
        if device is None or signature is None or is_capturing():
            return self._function(*args, **kwargs)

        with self._lock:
            graph = None if self._busy else self._run_graph(signature, leaves, structure, device)
            if graph is not None:
                if not self._read_only:
                    graph.write_back(tensors)
                return graph.results()  # type: ignore[no-any-return]
        result = self._function(*args, **kwargs)
        if any(isinstance(r, Tensor) and r.requires_grad for r in pytree.tree_leaves(result)):
            _remember(self._refused, signature)  # a replay would have no gradient
        _remember(self._warmed, (signature, threading.get_ident()))
        return result

    def _device_for(self, tensors: list[Tensor]) -> torch.device | None:
        """None for a call that cannot be captured. All graphs are on the first one's device."""
        device = self._device or (tensors[0].device if tensors else None)
        if device is None or device.type != "cuda":
            return None
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        wants_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        dense = all(t.device == device and t.layout is torch.strided for t in tensors)
        if wants_gradient or not dense:
            return None
        # A graph copies each argument to its own buffer, which would break aliasing between them.
        aliased = not self._read_only and _share_memory(tensors)
        return None if aliased else device

    def _run_graph(
        self, signature: Hashable, leaves: list[Any], structure: Any, device: torch.device
    ) -> _Graph | None:
        """Does the call's work, by replay or by capture. None if it is left to be done eagerly."""
        graph = self._graphs.get(signature)
        if signature in self._refused or (graph is None and not self._may_capture(signature)):
            return None
        stream = torch.cuda.current_stream(device)
        if self._last_stream not in (None, stream):
            stream.wait_stream(self._last_stream)
        self._device, self._last_stream, self._busy = device, stream, True
        try:
            if graph is None:
                return self._capture(signature, leaves, structure, device)
            tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
            for buffer, tensor in zip(graph.inputs, tensors, strict=True):
                buffer.copy_(tensor)
            for step in graph.capture.steps:
                step()
            return graph
        except Diverged as error:
            self._refuse(signature, str(error))
            self._drop_graphs()
            return None
        finally:
            self._busy = False

    def _may_capture(self, signature: Hashable) -> bool:
        warmed = (signature, threading.get_ident()) in self._warmed
        return warmed and len(self._graphs) < self._max_graphs

    def _capture(
        self, signature: Hashable, leaves: list[Any], structure: Any, device: torch.device
    ) -> _Graph | None:
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        inputs = [tensor.detach().clone() for tensor in given]
        buffers = iter(inputs)
        static = [next(buffers) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(static, structure)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        capture = Capture(_capture_stream(device), self._pool)
        try:
            outputs, shape = pytree.tree_flatten(
                capture.run(lambda: self._function(*args, **kwargs))
            )
            require_plain(outputs, "it")
        except BaseException as error:
            # The failed capture's memory stays in the pool until all the pool's graphs are freed.
            if not self._graphs or self._measure() > self._max_bytes:
                self._drop_graphs()
            if not isinstance(error, Exception):
                raise
            self._refuse(signature, f"its capture failed: {_headline(error)}")
            return None

        graph = self._graphs[signature] = _Graph(capture, inputs, outputs, shape)
        if (size := self._measure()) > self._max_bytes:
            self._refuse(signature, f"its graphs would hold {size} bytes, more than max_bytes")
            self._drop_graphs()
        return graph

    def _measure(self) -> int:
        segments = torch.cuda.memory_snapshot()
        pool = sum(s["total_size"] for s in segments if s["segment_pool_id"] == tuple(self._pool))
        self._bytes = pool + sum(t.nbytes for graph in self._graphs.values() for t in graph.inputs)
        return self._bytes

    def _drop_graphs(self) -> None:
        if self._last_stream is not None:
            self._last_stream.synchronize()
        self._graphs, self._pool, self._bytes = {}, None, 0

    def _refuse(self, signature: Hashable, why: str) -> None:
        _remember(self._refused, signature)
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        warnings.warn(f"{name} runs eagerly for these arguments: {why}", RuntimeWarning, 2)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS never frees the workspace of a stream."""
    return torch.cuda.Stream(device)


def _signature(leaves: list[Any], structure: Any, device: torch.device) -> Hashable | None:
    described = tuple(
        (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)
        for leaf in leaves
    )
    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
    # The structure's repr, since some versions of torch cannot hash one with a dict in it.
    signature: Any = described, repr(structure), modes, device
    try:
        hash(signature)
    except TypeError:
        return None
    return signature  # type: ignore[no-any-return]


def _share_memory(tensors: list[Tensor]) -> bool:
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    return len(set(storages)) < len(storages)


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _remember(known: set[Any], item: Hashable) -> None:
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known.add(item)
