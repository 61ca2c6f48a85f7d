"""CUDA graph capture."""

from collections.abc import Callable

import torch


class GraphPool:
    """Graphs that share their memory, so each must leave its results in tensors from outside."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def run_and_capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Runs `function` once, and returns a way to replay it."""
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
                function()
            finally:
                graph.capture_end()
        caller.wait_stream(self._stream)
        return graph.replay
