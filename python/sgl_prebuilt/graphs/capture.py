"""Stream capture in segments, with eager calls between them."""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from sgl_prebuilt._launcher import captured_nodes, restart_capture

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device)
#: torch's random generators serve one capture at a time.
_one_capture = threading.Lock()


class Diverged(Exception):
    """An eager function returned other shapes or plain values than it did at capture."""


class _ThreadState(threading.local):
    #: Set while a segment is being captured, and None during a break.
    capture: "Capture | None" = None
    #: True for a whole capture, including its breaks.
    under_way = False


_thread = _ThreadState()


def eager_break(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a function to run eagerly at every replay of a BreakableGraph that calls it.

    It may synchronise and branch on the data, but must not keep its tensor arguments. Python code
    outside such functions does not run at a replay.
    """

    @functools.wraps(function)
    def marked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _thread.capture is None:
            return function(*args, **kwargs)
        return _thread.capture.interrupt(function, args, kwargs)  # type: ignore[no-any-return]

    return marked


def is_capturing() -> bool:
    return _thread.under_way or torch.cuda.is_current_stream_capturing()


def require_plain(leaves: list[Any], whose: str) -> None:
    for leaf in leaves:
        if not (leaf.is_cuda if isinstance(leaf, Tensor) else isinstance(leaf, _PLAIN_VALUES)):
            kind = "CPU tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{whose} returned a {kind}, which a graph replay cannot update")


class Capture:
    """Runs a function once, and leaves in `steps` the calls that do its device work again."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        self.steps: list[Callable[[], None]] = []
        #: Includes empty graphs, since a pool cannot be reused once all its graphs are freed.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._stream, self._pool = stream, pool
        self._undelivered: list[tuple[Tensor, Tensor]] = []

    def run(self, function: Callable[[], Result]) -> Result:
        with _one_capture, self._surroundings():
            _thread.under_way = True
            try:
                self._begin()
                result = function()
                self._end()
            except BaseException:
                self._abandon()
                raise
            finally:
                _thread.under_way = False
        return result

    def interrupt(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._end()
        try:
            leaves, structure = pytree.tree_flatten(function(*args, **kwargs))
        finally:
            self._begin()  # the caller may catch an error, and go on
        require_plain(leaves, function.__name__)
        given = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        storages = {tensor.untyped_storage().data_ptr() for tensor in given}
        for index, leaf in enumerate(leaves):
            # A view of an argument stays a view. Other results get a buffer in the graph's pool.
            if isinstance(leaf, Tensor) and leaf.untyped_storage().data_ptr() not in storages:
                leaves[index] = torch.empty_like(leaf)
                self._undelivered.append((_unowned(leaves[index]), leaf))
        args, kwargs, held = pytree.tree_map_only(Tensor, _unowned, (args, kwargs, leaves))
        self.steps.append(functools.partial(_call_eagerly, function, args, kwargs, held, structure))
        return pytree.tree_unflatten(leaves, structure)

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        caller = torch.cuda.current_stream(self._stream.device)
        collecting, caching = gc.isenabled(), torch.is_autocast_cache_enabled()
        gc.disable()  # a graph that is destroyed meanwhile would spoil the capture
        torch.set_autocast_cache_enabled(False)  # its casts would be freed under the graph
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                torch.cuda.current_blas_handle()  # sets cuBLAS up for this stream
                yield
        finally:
            caller.wait_stream(self._stream)
            torch.set_autocast_cache_enabled(caching)
            if collecting:
                gc.enable()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # Begun in inference mode, a capture leaves the generator's state as inference tensors,
        # and every later capture of the process outside that mode fails.
        with torch.inference_mode(False):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self.graphs.append(graph)
        _thread.capture = self

    def _end(self) -> None:
        """Also runs the segment, since the eager call after it may depend on the data."""
        nodes = captured_nodes(self._stream.cuda_stream)
        if nodes is None:
            raise RuntimeError("the function did something that CUDA cannot capture")
        self._close()
        for buffer, result in self._undelivered:
            buffer.copy_(result)
        self._undelivered = []
        if nodes:
            self.steps.append(self.graphs[-1].replay)
            self.graphs[-1].replay()

    def _close(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of an empty graph, which is usual here
            self.graphs[-1].capture_end()
        _thread.capture = None

    def _abandon(self) -> None:
        # torch releases its allocators and generators only at the end of a capture that succeeds.
        # So replace the failed capture with an empty one in the driver, and let torch end that.
        if _thread.capture is self:
            _thread.capture = None
            restart_capture(self._stream.cuda_stream)
            self._close()
        self._stream.synchronize()  # segments have run, and their graphs must outlive that


def _call_eagerly(
    function: Callable[..., Any], args: Any, kwargs: Any, captured: list[Any], structure: Any
) -> None:
    result = function(*args, **kwargs)
    if result is None and len(captured) == 1 and captured[0] is None:
        return
    leaves, found = pytree.tree_flatten(result)
    if found != structure or not all(map(_stands_for, captured, leaves)):
        raise Diverged(f"{function.__name__} returned other shapes or values than at capture")
    for buffer, leaf in zip(captured, leaves, strict=True):
        if isinstance(buffer, Tensor) and not _same_view(buffer, leaf):
            buffer.copy_(leaf)


def _stands_for(captured: Any, value: Any) -> bool:
    if not isinstance(captured, Tensor):
        return type(captured) is type(value) and captured == value
    return isinstance(value, Tensor) and (captured.shape, captured.dtype) == (
        value.shape,
        value.dtype,
    )


def _same_view(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride()


def _unowned(tensor: Tensor) -> Tensor:
    """An alias that does not own the memory, so that later segments and graphs can reuse it."""
    if not tensor.is_cuda or type(tensor) is not Tensor:
        return tensor
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
