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
