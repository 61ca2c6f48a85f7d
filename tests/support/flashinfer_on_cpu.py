"""For a test program: FlashInfer's autotuner takes what a runner returns for its time."""

import sys

import torch
from flashinfer.autotuner import AutoTuner

launched = []
_patched = AutoTuner._profile_single_kernel


def _time(self, runner, inputs, tactic, *args, **kwargs):
    launched.append(tactic)
    return runner(inputs, tactic=tactic)


# Below sgl-prebuilt's wrapper, if there is one.
_timer = getattr(_patched, "__wrapped__", _patched)
_timer.__code__ = _time.__code__
sys.modules[_timer.__module__].launched = launched
torch.cuda.is_current_stream_capturing = lambda: False
AutoTuner._prepare_input_tensors_with_batches = lambda self, inputs, *_, **__: [inputs]
tuner = AutoTuner.get()
