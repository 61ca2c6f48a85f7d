"""What a served program may do on a real GPU, with no compiler and no cache."""

import sys

import pytest

from support import commands

pytestmark = [pytest.mark.gpu, pytest.mark.toolchain]

PROGRAM = """
import hashlib, torch, triton, triton.language as tl

active = triton.runtime.driver.active
print(active.get_current_target(), active.utils.get_device_properties(0))

@triton.jit
def noise(out, x, seed, negate, tiny: tl.float64, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.rand(seed, at) + tl.load(x + at, at < count).to(tl.float32) + tiny
    tl.store(out + at, tl.where(negate, -value, value), at < count)

class Subclass(torch.nn.Parameter):
    pass

out = torch.zeros(8, 100, dtype=torch.float64, device="cuda")
x = torch.arange(100, device="cuda")
half = Subclass(x.half())
inputs = [x > 50, x.char(), x.short(), x.to(torch.float8_e5m2), half, x.cpu().pin_memory()]
inputs.append(triton.reinterpret(x.half(), tl.int16))
for row, source in enumerate(inputs):
    noise[(2,)](out[row], source, 2**40 + 2 * row + 1, row % 2 == 0, 1e-12, 100, BLOCK=64)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    noise[(2,)](out[7], half, 2**40 + 1, True, 0.0, 100, BLOCK=64)
half.data += 1
graph.replay()
kernel = noise.warmup(torch.float64, torch.float32, 3, True, 0.0, 100, BLOCK=64, grid=(1,))
kernel._init_handles()
assert kernel.n_regs > 0 and out.all()
print(kernel.metadata.shared, hashlib.sha256(out.cpu().numpy().tobytes()).hexdigest())
"""


def test_unusual_launches_equal_the_jits(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    program = ["--", sys.executable, "app.py"]
    recorded = commands.cli("record", *program, cwd=tmp_path)
    wheel = commands.build("kernels.lock", output=tmp_path, archs="", cwd=tmp_path)
    bare = {"PATH": "", "TRITON_CACHE_DIR": "/proc/unwritable"}
    served = commands.cli("run", "--strict", "--pack", wheel, *program, cwd=tmp_path, env=bare)
    assert served.stdout == recorded.stdout == commands.python("app.py", cwd=tmp_path).stdout


SLOW_HOST = """
import time, torch, triton, triton.language as tl

def dawdle(given):
    end = time.perf_counter() + 250e-6
    while time.perf_counter() < end:
        pass

configs = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 2048}, pre_hook=dawdle)]

@triton.autotune(configs, [])
@triton.jit
def clear(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0)

out = torch.empty(2**21, device="cuda")
clear[lambda meta: (len(out) // meta["BLOCK"],)](out)
print(clear.best_config.kwargs["BLOCK"])
"""


def test_the_hosts_time_does_not_choose_a_recorded_config(tmp_path):
    (tmp_path / "app.py").write_text(SLOW_HOST)
    recorded = commands.cli("record", "--", sys.executable, "app.py", cwd=tmp_path)
    assert recorded.stdout.split() == ["2048"]
