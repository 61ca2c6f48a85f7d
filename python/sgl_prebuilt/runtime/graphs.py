"""CUDA graph capture."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


class GraphPool:
    """Graphs that share their memory, so a replay may overwrite the result of any other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Result]) -> Callable[[], Result]:
        """`function` runs once for real first, so running it twice must do no harm."""
        graph = torch.cuda.CUDAGraph()
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        # Not torch.cuda.graph, whose garbage collection costs more than the capture.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            function()  # cuBLAS cannot set itself up for a stream during capture
            # Begun in inference mode, a capture leaves the generator's state as inference tensors,
            # and every later capture of the process outside that mode fails.
            with torch.inference_mode(False):
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        caller.wait_stream(self._stream)

        def replay() -> Result:
            graph.replay()
            return result

        return replay
