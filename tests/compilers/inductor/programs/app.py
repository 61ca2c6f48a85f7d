"""Compiles some programs, each after one change, and prints the code that each one got.

The arguments are `cold` or `cached`, and then PROGRAM:CHANGE for each case. `list` prints the
changes. Each case has a process of its own, so no change outlasts it.
"""

from support import inductor_on_cpu

# isort: split
import hashlib
import json
import os
import re
import sys

import torch
import traced
from changes import EDITS, settings
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from workloads import PROGRAMS

from support.triton_real_driver import fake

TRACED = "model", "objects", "subclassing", "inheriting", "constructing", "assuming", "reading"
PROGRAMS |= {name: getattr(traced, name) for name in TRACED}
TENSORS = torch.Tensor, torch.nn.Parameter


def outcome(program, change):
    code = []
    GraphLowering.save_output_code = code.append
    inductor_on_cpu.events["launches"].clear()
    counters.clear()
    try:
        change()
    except Exception:
        return {"refused": True}  # as a setting that this build of torch lacks is
    try:
        result = program()
    except Exception as error:
        is_miss = "`sgl-prebuilt record`" in str(error) or "cannot be served" in str(error)
        return {"miss": str(error)} if is_miss else {"code": type(error).__name__}
    lines = (re.sub(r"\s*#.*", "", line) for text in code for line in text.splitlines())
    wrapper = hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()
    values = (value for module in PyCodeCache.modules for value in vars(module).values())
    constants = sorted({value.sum().item() for value in values if type(value) in TENSORS})
    launches = inductor_on_cpu.events["launches"]
    return {
        "code": [wrapper, launches, constants, str(result.dtype), result.stride()],
        "generated": counters["inductor"]["fxgraph_cache_miss"],
        "traced": counters["aot_autograd"]["autograd_cache_miss"],
        "traced by Dynamo": counters["stats"]["unique_graphs"],
    }


def main(mode, *cases):
    changes = {"nothing": lambda: None, **EDITS, **traced.EDITS, **settings()}
    if mode == "list":
        return print("settings", json.dumps(list(settings())))
    if mode == "cold":
        torch._inductor.config.fx_graph_cache = False
        torch._functorch.config.enable_autograd_cache = False
    # So that no case has to set Inductor up. This setting keeps a stored graph from serving it.
    with torch.backends.cudnn.flags(benchmark=bool(os.environ.get("SERVED")), enabled=True):
        torch.compile(lambda x: (x @ x).tan())(torch.ones(8, 8))
    for case in cases:
        program, _, change = case.partition(":")
        if not (child := os.fork()):
            fake._process = os.getpid()  # or it refuses a forked process, as the real one does
            if mode == "cold":  # Triton's key has the ptxas of the process's first kernel
                os.environ["TRITON_CACHE_DIR"] += f"/{os.getpid()}"
            print(
                "case", json.dumps([case, outcome(PROGRAMS[program], changes[change])]), flush=True
            )
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, case


main(*sys.argv[1:])
