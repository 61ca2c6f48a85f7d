"""A replayed tuning leaves the program as a real one does."""

import pytest

from support.triton_programs import Machine, each_release, report

pytestmark = pytest.mark.toolchain

PROGRAM = """
def adding(amount):
    amount = tl.constexpr(amount)

    @triton.jit
    def add(x):
        return x + amount

    return add

@triton.jit
def fill(out, size, STEP: tl.constexpr, BLOCK: tl.constexpr = 1):
    tl.store(out, STEP(size) * BLOCK)

def launch(tuner, *arguments, **constants):
    out = tensor(1) + 7
    tuner[(1,)](out, *arguments, **constants)
    best = [config is tuner.best_config for config in tuner.configs].index(True)
    print("RESULT", out.item(), best, hasattr(tuner, "configs_timings"))

blocks = [triton.Config({"BLOCK": block}) for block in (2, 3)]
one = adding(1)
launch(triton.autotune(blocks, ["size"], reset_to_zero=["out"])(fill), 5, one)

# Configs that print alike.
alike = [triton.Config({"STEP": adding(amount)}) for amount in (2, 3)]
launch(triton.autotune(alike, ["size"])(fill), 6)
hooked = [triton.Config({}, pre_hook=lambda given, n=n: given["out"].fill_(n)) for n in (1, 2)]
launch(triton.autotune(hooked, ["size"])(fill), 7, one)

# A key that prints its address, and keys that print differently and are one key to Triton.
@triton.jit
def apply(out, flag: tl.constexpr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out, FUNCTION(tl.load(out)) * BLOCK)

tuner = triton.autotune(blocks, ["flag", "FUNCTION"])(apply)
for flag in (2, 2.0)[:: int(sys.argv[1])]:
    launch(tuner, flag, tl.exp)
"""


def results(run):
    return [line for line in run.stdout.splitlines() if line.startswith("RESULT")]


@pytest.mark.parametrize("version", each_release())
def test_a_replayed_tuning_equals_the_real_one(tmp_path, driver, version):
    machine = Machine(tmp_path, driver, version)
    machine.write(PROGRAM)
    real = machine.record("1", env={"FIRST_WINS": "1"})
    assert results(real)[0] == "RESULT 0.0 0 True"
    machine.build("--exact")
    for replayed in (machine.record("-1"), machine.serve("-1", "--strict")):
        assert report(replayed)["timings"] == 0
        assert results(replayed) == results(real)


SIZED = """
import torch

def timing(call, quantiles):
    \"""Each program costs a little, and so does each idle thread. It also spoils the output.\"""
    from support.triton_on_cpu import jit_launches, timings
    timings.append(call())
    out.add_(1)
    programs = jit_launches.pop()["grid"][0]
    return [programs + tried[-1] / 100] * 3

@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 4096)], [], do_bench=timing)
@triton.jit
def clear(out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 0, at < size)

tried = []
for size in map(int, sys.argv[1:]):
    out = tensor(size)
    grid = lambda meta: (tried.append(meta["BLOCK"]) or triton.cdiv(size, meta["BLOCK"]),)
    clear[grid](out, size)
    print("RESULT", size, clear.best_config.kwargs["BLOCK"], int(out[0]))
"""


@pytest.mark.parametrize("order", [["1 100000 90000"], ["100000", "1"]], ids=["one run", "two"])
def test_the_order_of_the_recorded_sizes_does_not_decide_the_config(tmp_path, driver, order):
    machine = Machine(tmp_path, driver)
    machine.write(SIZED)
    runs = [machine.record(sizes) for sizes in order]
    assert sum(report(run)["timings"] for run in runs) == 4
    # Only a key's first launch may run the kernel more than once, as under the JIT.
    assert all(line.endswith(" 0") for line in results(runs[0])[1:])
    machine.build()
    for sizes in ("2 300000 5", "300000 2 50000"):
        served = machine.serve(sizes, "--strict")
        expected = [f"RESULT {n} {16 if int(n) < 10 else 4096} 0" for n in sizes.split()]
        assert (results(served), report(served)["timings"]) == (expected, 0)


NOISY = """
from support.triton_on_cpu import jit_launches

#: In microseconds, at sizes of 1 and of 4,096: by chance the first wins at 1.
TIMES = {(8, 4): (5.0, 40), (16, 4): (5.4, 10), (16, 16): (5.2, 9.9)}

def timing(call, quantiles):
    call()
    jit_launches.pop()
    return [TIMES[tried[-1]][size > 1] / 1000] * 3

configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in TIMES]

@triton.autotune(configs, [], do_bench=timing)
@triton.jit
def clear(out, size, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0, tl.arange(0, BLOCK) < size)

tried = []
for config in configs:
    config.pre_hook = lambda given: tried.append((given["BLOCK"], given["num_warps"]))
for size in map(int, sys.argv[1:]):
    clear[(1,)](tensor(size), size)
    print("RESULT", size, *tried[-1])
"""


def test_a_winner_by_noise_serves_only_its_own_size(tmp_path, driver):
    machine = Machine(tmp_path, driver)
    machine.write(NOISY)
    assert results(machine.record("1 4096")) == ["RESULT 1 8 4", "RESULT 4096 16 4"]
    recording = machine.lock.read_bytes()
    machine.record("1 4096")
    assert machine.lock.read_bytes() == recording
    machine.build()
    served = results(machine.serve("5 1 2 4096", "--strict"))
    assert served == ["RESULT 5 16 4", "RESULT 1 8 4", "RESULT 2 16 4", "RESULT 4096 16 4"]


CROWDED = """
def load_binary(name, cubin, shared, device):
    return 1, "", registers.pop(0), 0, 1024

def timing(call, quantiles):
    call()
    return [times.pop(0)] * 3

registers, times = [int(sys.argv[1]), 150], [0.0130, 0.0127]
triton.runtime.driver.active.utils.load_binary = load_binary

@triton.autotune([triton.Config({}, num_warps=n) for n in (4, 8)], [], do_bench=timing)
@triton.jit
def fill(out):
    tl.store(out, 1)

fill[(1,)](MockTensor("float32"))
print("RESULT", fill.best_config.num_warps)
"""


@pytest.mark.parametrize(("registers", "warps"), [("150", 4), ("250", 8)])
def test_a_tie_goes_to_the_config_with_registers_to_spare(tmp_path, driver, registers, warps):
    machine = Machine(tmp_path, driver)
    machine.write(CROWDED)
    assert results(machine.record(registers)) == [f"RESULT {warps}"]


CLEARED = """
from types import SimpleNamespace
from triton.backends.nvidia.driver import CudaDriver

def clear_cache():
    fills = []
    CudaDriver.clear_cache(None, SimpleNamespace(zero_=lambda: fills.append(0)))
    return len(fills)

def timing(call, quantiles):
    print("RESULT", clear_cache() > 1)
    return [1.0] * 3

@triton.autotune([triton.Config({"BLOCK": n}) for n in (1, 2)], [], do_bench=timing)
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out, BLOCK)

fill[(1,)](MockTensor("float32"))
print("RESULT", clear_cache())
"""


@pytest.mark.parametrize("version", each_release())
def test_only_an_autotuners_timer_gives_the_host_more_time(tmp_path, driver, version):
    machine = Machine(tmp_path, driver, version)
    machine.write(CLEARED)
    assert results(machine.record()) == ["RESULT True", "RESULT True", "RESULT 1"]
