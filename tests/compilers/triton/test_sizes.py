"""General variants: sizes that were never recorded get a variant that is valid for them."""

import json
from pathlib import Path

import pytest

from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.recording import lockfile
from support import commands
from support.triton_programs import Machine, report

pytestmark = pytest.mark.toolchain

PROGRAM = """
import json, random

def small_blocks_for_short_rows(configs, given, **_):
    return [c for c in configs if c.kwargs["BLOCK"] <= 32 or given["width"] >= 64]

@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (16, 32, 64)], ["width"],
    {"early_config_prune": small_blocks_for_short_rows},
)
@triton.jit
def fill(out, rows, width, row_stride, step, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0) * row_stride + at * step, rows, at < width)

@triton.jit
def batched(out, BATCH: tl.constexpr, TILE: tl.constexpr, UNUSED: tl.constexpr):
    tl.store(out + tl.arange(0, TILE), (BATCH - 2) // 4 + tl.program_id(0) % (BATCH * 4096))

@triton.jit
def fraction(out, COUNT: tl.constexpr):
    tl.store(out, 1.0 / COUNT)

def launch_fill(rows, width, offset=0):
    return fill[lambda meta: (meta["BLOCK"],)](tensor(offset=offset), rows, width, 4096, 1)

def recorded():
    for rows, width, offset in ((1, 1024, 0), (48, 32, 1), (5, 17, 0)):
        launch_fill(rows, width, offset)
    for batch, tile in ((3, 16), (8, 64)):
        batched[(1,)](tensor(), batch, tile, batch)
        fraction[(1,)](tensor(), batch)

def any_sizes():
    draw = random.Random(0)
    size = lambda: draw.choice([1, 16 * draw.randint(0, 300), draw.randint(0, 5000)])
    cases = [(size(), size(), draw.randrange(5)) for _ in range(300)]
    print(json.dumps([(*case, launch_fill(*case).hash) for case in cases]))

for step in sys.argv[1:]:
    try:
        eval(step.replace("GO", "[(1,)]"))
    except RuntimeError as error:
        print("swallowed")
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory, driver):
    machine = Machine(tmp_path_factory.mktemp("sizes"), driver)
    machine.write(PROGRAM)
    machine.record("recorded()")
    machine.build("--vary", "batched.BATCH", "--vary", "batched.TILE=16,32,64")
    units = open_pack(machine.wheel).units()
    machine.entries = {e.cubin: e for _, _, unit in units for e in unit.variants.values()}
    return machine


def test_with_no_option_the_build_is_for_the_recorded_gpu_and_past_the_recorded_values(
    machine, tmp_path
):
    built = commands.cli("build", machine.lock, "-o", tmp_path, "--leave-out=fill", "--name=plain")
    wheel = Path(built.stdout.strip())
    assert open_pack(wheel).manifest.targets == ["sm_90a"]
    assert "fraction" not in built.stderr.partition("not for")[2]  # a guess that did not compile
    steps = [f"batchedGO(tensor(),77,{tile},9)" for tile in (4, 32, 256, 512)]
    strict = "run", "--strict", "--pack", wheel
    run = machine.app(*strict, steps=[*steps, "fractionGO(tensor(),6)"], status=1)
    assert [launch["params"][1] for launch in report(run)["served"]] == [77] * 3
    assert "TILE is 512" in run.stderr and "COUNT is 6" in run.stderr


def test_whatever_the_sizes_the_variant_promises_nothing_that_they_break(machine):
    run = machine.serve("any_sizes()", "--strict")
    cases, result = json.loads(run.stdout.splitlines()[0]), report(run)
    assert (result["timings"], result["jit"]) == (0, [])
    for (rows, width, offset, variant), launch in zip(cases, result["served"], strict=True):
        entry = machine.entries[variant]
        assert entry.sha256 == launch["cubin"]
        given = {"out": 4 * offset, "rows": rows, "width": width, "row_stride": 4096, "step": 1}
        divisors = {param.name: param.divisor for param in entry.visible_params}
        assert all(given[name] % divisor == 0 for name, divisor in divisors.items())
        assert all(given.get(name, value) == value for name, value in entry.constants.items())
        assert launch["params"][1 : len(divisors)] == [given[name] for name in divisors][1:]
        # What stayed fixed keeps its promise, and the tuning is the nearest that is not pruned.
        assert (divisors["row_stride"], entry.constants["step"]) == (16, 1)
        assert launch["grid"][0] == entry.constants["BLOCK"] == (64 if width > 181 else 32)
        if (offset % 4, rows % 16, width % 16) == (0, 0, 0):
            assert set(divisors.values()) == {16}


def test_a_constexpr_is_passed_at_run_time_only_where_the_arithmetic_agrees(machine):
    steps = [f"batchedGO(tensor(),{batch},32,9)" for batch in (77, 1, 2**19, 2**19 - 1)]
    run = machine.serve(" ".join([*steps, "batchedGO(tensor(),3,128,3)"]), "--strict", status=1)
    assert [launch["params"][1] for launch in report(run)["served"]] == [77, 2**19 - 1]
    assert "sgl-prebuilt: 3 misses:" in run.stderr
    assert "with BATCH=1, UNUSED=9, dividing -1 by 4 would give another result" in run.stderr
    assert "with BATCH=524288, UNUSED=9, 32-bit arithmetic would overflow" in run.stderr
    assert "Against the nearest one: TILE is 128, not " in run.stderr


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("batched.TILE", "list of values instead, as in --vary batched.TILE=16,32,64"),
        ("fraction.COUNT", "floating-point arithmetic is done on it at compile time"),
        ("fill.rows", "integer constexprs and options are BLOCK, num_stages, num_warps"),
        ("fill.num_warps=3,4", "each value must be a power of two"),
        ("fil.BLOCK", "no such kernel; there are batched, fill, fraction"),
        ("batched.BATCH=" + ",".join(map(str, range(600))), "more than 512 general variants"),
    ],
    ids=["tile", "float", "argument", "warps", "kernel", "limit"],
)
def test_what_cannot_be_varied_is_refused_by_name(machine, tmp_path, option, complaint):
    others = {"fill", "batched", "fraction"} - {option.partition(".")[0]}
    flags = [f"--leave-out={name}" for name in others]
    build = ["build", machine.lock, "--vary", option, "--archs", "90a", "-o", tmp_path, *flags]
    assert complaint in commands.cli(*build, "--name", "refused", status=1).stderr


def test_exact_serves_only_what_was_recorded(machine):
    run = machine.serve(
        "recorded() launch_fill(7,1024,1) launch_fill(1,2048)", "--strict", "--exact", status=1
    )
    assert len(report(run)["served"]) == 7
    assert "has only a general variant" in run.stderr
    assert "has no autotuning recorded that serves (width=2048" in run.stderr


def test_strict_counts_every_compilation_even_if_the_program_swallows_the_error(machine, tmp_path):
    (tmp_path / "m.c").write_text("int main() {}")
    source = "triton.compiler.ASTSource(fraction,dict(out='*fp32',COUNT='constexpr'),dict(COUNT=5))"
    spawn = "__import__('subprocess').run(['c++',{}],capture_output=True)"
    steps = [
        f"triton.compile({source})",
        spawn.format(f"'-c','{tmp_path}/m.c','-o','{tmp_path}/m.o'"),
    ]
    steps += [spawn.format("'--version'"), "fractionGO(tensor(),6)"]
    run = machine.serve(" ".join(steps), "--strict", status=1)
    assert run.stdout.count("swallowed") == 3
    summary = run.stderr[run.stderr.index("sgl-prebuilt: 3 misses:") :].splitlines()
    assert "__main__.fraction (a call of triton.compile) is in no pack" in summary[1]
    assert "m is a native module that no pack has" in summary[2]
    assert "COUNT is 6, not " in summary[3]

    allowed = machine.serve(" ".join(steps), "--strict", "--allow", "frac*", "--allow", "c++")
    assert [launch["symbol"] for launch in report(allowed)["jit"]] == ["fraction"]


def test_a_config_that_the_program_times_by_itself_is_a_miss(machine):
    timing = "fill._bench(tensor(),2**40,99,4096,1,config=fill.configs[0],grid=(1,),warmup=False)"
    run = machine.serve(f"setattr(fill,'nargs',dict()) {timing}", "--strict", status=1)
    assert "1 miss:\n  __main__.fill has no variant" in run.stderr and not report(run)["jit"]


def test_misses_are_recorded_to_be_merged_and_built(machine, tmp_path):
    misses = tmp_path / "misses.lock"
    flags = "--record-misses", misses
    steps = "fractionGO(tensor(),6) launch_fill(2**40,99)"
    refused = machine.serve(steps, "--strict", *flags, status=1).stderr
    assert "rows is i64" in refused and "saves this only without --strict" in refused
    machine.serve("fractionGO(tensor(),7) launch_fill(1,2048)", "--exact", *flags)
    kernels = {k.function: k for k in lockfile.read(misses)["triton"].kernels.values()}
    assert sorted(v.constants["COUNT"] for v in kernels["fraction"].variants.values()) == [6, 7]
    ((choice,), (variant,)) = kernels["fill"].choices, kernels["fill"].variants
    assert (choice.key.partition(",")[0], choice.variant) == ("width=2048", variant)

    wheel = commands.build(misses, "--exact", "--name", "misses", output=tmp_path)
    steps = "recorded() fractionGO(tensor(),6) launch_fill(1,2048)"
    assert len(report(machine.serve(steps, "--pack", wheel, "--strict", "--exact"))["served"]) == 9
