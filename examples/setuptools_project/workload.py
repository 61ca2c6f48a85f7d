"""Calls the library with each dtype that its wheel is to serve: python workload.py [SIZE...]"""

import sys

import torch

from layer_ops import swish_gate

for dtype in (torch.bfloat16, torch.float16):
    for count in map(int, sys.argv[1:] or (1001, 2**20)):
        gate, value = (torch.randn(count, dtype=dtype).cuda() for _ in range(2))
        expected = torch.nn.functional.silu(gate.float()) * value
        torch.testing.assert_close(swish_gate(gate, value), expected.to(dtype))
print("The results agree with torch's.")
