"""Stands in for `python FILE` and `python -c CODE`, with `.cuda()` moving to a fake GPU."""

import runpy
import sys

import torch

from support import fake_tensors, triton_on_cpu  # noqa: F401 (it installs the fake drivers)

torch.Tensor.cuda = fake_tensors.on_gpu
if sys.argv[1] == "-c":
    exec(sys.argv[2])
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
