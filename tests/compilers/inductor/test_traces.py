"""Dynamo's traces: any order of calls is served, a miss runs eagerly, and `verify` sees an edit."""

import itertools
import shutil

import pytest
import torch

from support import commands
from support.stored import places_of
from support.triton_programs import report
from support.triton_stubs import TRITON_OF_TORCH, StubMachine, misses

pytestmark = pytest.mark.toolchain
MODEL = """
import enum, itertools, os, torch
from constants import ONE as OFFSET

WORD, KEY = "PLANTED".title(), "PLANTED".lower() + "-7f3a"
TABLE = {KEY: 2}

def plain(x):
    "PLANTED in a docstring"
    return x * 2 + OFFSET

def greeting(x):
    return x - 2, "Bearer " + WORD

def looking_up(x):
    return x - TABLE[KEY] - 1

def broken(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()

def trained(x):
    return (x * x).sum()

def as_in_transformers(x):
    return x * BY_CLASS[str(Settings)] + (torch._C._get_tracing_state() is None)

def newer(x):
    return x * 7

def scaled(x):
    return (x * 5).sum()

def quoting(x):
    return x - 1, os.environ["A_TOKEN"]

class Settings:
    table = {"rate": 2}

BY_CLASS = {str(Settings): 11}

class Made:
    def __init__(self, settings=Settings):
        self.rate = settings.table["rate"]

class Level(enum.Enum):
    LOW = 1

class Lenient(enum.Enum):
    LOW = 1
    _missing_ = classmethod(lambda kind, value: kind.LOW)

COUNTER, LAYER, Level.LOW.bits = itertools.count(1), torch.nn.ReLU(), 8
#: Dynamo reads these with no guard that another process could evaluate.
def counting(x): return x * 3 + next(COUNTER)
def making(x): return x * 3 + Made().rate
def of_an_enum(x): return x * 3 + Level(1).bits
def lenient(x): return x * 3 + Lenient(5).value
def printing(x): return x * 3 + len(str(LAYER))
def listing(x): return x * 3 + bool(os.getenv("A") or any(n == "A_TOKEN" for n in os.environ))

NORM = torch.nn.LayerNorm(100, elementwise_affine=False)
def restarted(x):  # Dynamo starts again, once it finds that the norm's eps must be a constant
    return NORM(x) + len(str(LAYER))

def colliding(mask, x):  # the sizes of x and of a base of mask hash to one name of a symbol
    return mask.sum() + x + len(str(LAYER))

def scaling(x, by):  # as SGLang's sampler does to logits, which only some steps slice from a buffer
    x[:] = torch.where(x < 0, x * by, x / by)

def shifting(x, by):
    x += by * 9

def swap(graph):  # with no `uuid`, so that the code is generated again at each start
    pass
"""
PROGRAM = """
import itertools, sys
from unittest import mock
from support import inductor_on_cpu
import torch, model
from sgl_prebuilt import UnsupportedError
from torch._dynamo.utils import counters

def go(function, *shapes, grad=False, **options):
    torch._dynamo.reset()
    counters.clear()
    compiled, before = torch.compile(function, **options), len(inductor_on_cpu.events["launches"])
    for shape in shapes:
        output = compiled(x := torch.ones(shape, requires_grad=grad))
        if grad:
            output.backward()
    launched = len(inductor_on_cpu.events["launches"]) - before
    total = float((x.grad if grad else output[0]).sum())
    print("RESULT", counters["stats"]["unique_graphs"], launched, total)

def fed_back():
    torch._dynamo.reset()
    counters.clear()
    again = torch.compile(model.as_in_transformers)
    again(torch.compile(model.plain)(torch.ones(500)))
    print("RESULT", counters["stats"]["unique_graphs"], 0, 0)

def masked(mask):
    torch._dynamo.reset()
    torch.compile(model.colliding, dynamic=True)(mask, torch.ones(4, 5))
    print("RESULT 0 0 0")

HOLDERS = {
    "own": lambda rows: torch.ones(rows, 100),
    "first_rows": lambda rows: torch.ones(16, 100)[:rows],
    "flat": lambda rows: torch.ones(rows * 100).view(rows, 100),
}

def held(function, *holders):
    torch._dynamo.reset()
    compiled = torch.compile(function, dynamic=True)
    before = len(inductor_on_cpu.events["launches"])
    for holder, rows in itertools.product(holders, (1, 4)):
        compiled(HOLDERS[holder](rows), torch.ones(rows, 100))
    print("RESULT 0", len(inductor_on_cpu.events["launches"]) - before, 0)

def uncached(*shapes):
    options = {"post_grad_custom_post_pass": model.swap}
    go(lambda x: x.tanh(), *shapes, dynamic=True, options=options)

def of_a_newer_torch():
    with mock.patch.dict("sgl_prebuilt.compilers.inductor.state.TESTED", torch=((2, 0), (2, 1))):
        go(model.newer, 8)

for step in sys.argv[1:]:
    try:
        eval(step, vars(model) | globals())
    except UnsupportedError:
        pass
"""
UNGUARDED = ["counting", "making", "lenient", "printing", "listing"]
if torch.__version__ >= "2.13":  # before, Dynamo has a guard for it
    UNGUARDED.append("of_an_enum")
RECORDED = [
    *(f"go({name},8)" for name in UNGUARDED),
    "of_a_newer_torch()",
    *(f"go({name},800,300,grad={name == 'trained'})" for name in ("plain", "broken", "trained")),
    "go(plain,(8,100),dynamic=True)",
    "go(restarted,(8,100),dynamic=True)",
    "masked(torch.ones(3))",
    *("held(scaling,'first_rows')", "held(shifting,'own')"),
    *(f"go({name},8)" for name in ("quoting", "greeting", "looking_up")),
    "go(as_in_transformers,800,300)",
    "uncached(5000)",
    "torch.compile(trained,dynamic=False)(torch.ones(2,2,requires_grad=True))",
]


def results(run):
    """For each step: how many graphs Dynamo traced, how many kernels ran, and a sum."""
    lines = (line.split()[1:] for line in run.stdout.splitlines() if line.startswith("RESULT"))
    return [(int(traced), int(launched), float(total)) for traced, launched, total in lines]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = StubMachine(tmp_path_factory, TRITON_OF_TORCH, PROGRAM)
    (machine.folder / "model.py").write_text(MODEL)
    (machine.folder / "constants.py").write_text("ONE = 1")
    machine.env["A_TOKEN"] = "PLANTED_VALUE"
    machine.recorded = machine.record(RECORDED)
    machine.install()
    return machine


def bare(machine, folder):
    for name in ("model.py", "constants.py"):
        shutil.copy(machine.folder / name, folder)
    return machine.elsewhere(folder)


def test_the_order_of_the_first_calls_does_not_decide_what_is_served(machine, tmp_path):
    orders = [",".join(map(str, order)) for order in itertools.permutations((500, 800), 2)]
    steps = [
        f"go({name},{order},grad={name == 'trained'})"
        for name in ("plain", "broken", "trained")
        for order in orders
    ]
    steps += ["go(plain,(32,32),(5,9),dynamic=True)", "uncached(7)"]
    run = machine.serve(steps, "--strict", **bare(machine, tmp_path))
    assert (report(run)["tools"], report(run)["timings"]) == ([], 0)
    assert [launched for _, launched, _ in results(run)] == [2, 2, 4, 4, 4, 4, 2, 1]
    traced = [count > 0 for count, _, _ in results(run)]
    assert traced == [False, False, True, True, True, True, False, True]
    assert (
        "(broken) is traced at each start, because it has a graph break" in machine.recorded.stderr
    )


def test_a_trace_that_starts_again_is_served(machine, tmp_path):
    run = machine.serve("go(restarted,(9,100),dynamic=True)", "--strict", **bare(machine, tmp_path))
    assert [launched for _, launched, _ in results(run)] == [1]


def test_a_size_that_takes_a_recorded_symbols_name_is_not_mistaken_for_it(machine):
    assert len(results(machine.serve("masked(torch.ones(9)[:3])"))) == 1


def test_a_graph_serves_a_tensor_whether_or_not_it_is_a_view(machine, tmp_path):
    holders = "own", "first_rows", "flat"
    orders = [holders[first:] + holders[:first] for first in range(len(holders))]
    steps = [f"held({name},*{order})" for name in ("scaling", "shifting") for order in orders]
    run = machine.serve(steps, "--strict", **bare(machine, tmp_path))
    assert [launched for _, launched, _ in results(run)] == [6] * len(steps)


def test_a_class_as_a_key_and_another_graphs_result_need_no_tracing(machine, tmp_path):
    run = machine.serve("fed_back()", "--strict", **bare(machine, tmp_path))
    assert results(run) == [(0, 0, 0)]


def test_a_size_that_no_trace_has_is_named_as_the_program_has_it(machine):
    (miss,) = misses(machine.serve("go(plain,1)", "--strict", status=1))
    assert "x is float32[1] (recorded: [2 or more, 2 or more] or [2 or more] or [800])" in miss


def test_with_no_compiler_a_miss_runs_eagerly_and_hides_no_later_graph(machine, tmp_path):
    many = ",".join(f"(2,2,{n})" for n in range(2, 300))  # more than Dynamo's limits allow
    steps = [f"go(plain,{many},800)", "go(lambda*x:x[0]+4,3)", "go(plain,(1,1,1),fullgraph=True)"]
    steps += [
        "go(scaled,3,grad=True)",
        "go(trained,(2,2),dynamic=False,grad=True)",
    ]
    options = bare(machine, tmp_path)
    options["env"]["SGLPREBUILT_MISSES"] = str(tmp_path / "misses")
    run = machine.serve(steps, **options)
    after_many, *others, backward = results(run)
    assert after_many[:2] == (0, 1)
    assert [row[1:] for row in others] == [(0, 5), (0, 3), (0, 15)]
    assert backward[1] == 1  # its forward pass was recorded
    assert report(run)["tools"] == []
    assert run.stderr.count("sgl-prebuilt: running it eagerly") == 5
    assert len(list((tmp_path / "misses").glob("*.miss"))) == 5


def test_a_trace_holds_no_docstring_and_no_text_that_may_be_a_secret(machine):
    for marker in ("PLANTED", "Planted", "planted"):
        assert places_of(marker, machine.lock) == []
    for name in ("quoting", "looking_up"):  # a newer Dynamo joins two texts in its bytecode
        assert f"({name}) is traced at each start" in machine.recorded.stderr


@pytest.mark.parametrize("name", UNGUARDED)
def test_what_cannot_be_compared_is_traced_at_each_start(machine, name):
    assert f"({name}) is traced at each start" in machine.recorded.stderr


def test_an_untested_release_of_torch_traces_at_each_start(machine):
    assert "(newer) is traced at each start, because this release" in machine.recorded.stderr


def test_verify_fails_after_an_edit_but_not_after_another_line_ending(machine, tmp_path):
    def verify(*arguments, status=0):
        path = [machine.wheel.parent, *machine.path]
        return commands.cli("verify", *arguments, path=path, cwd=tmp_path, status=status).stdout

    for name in ("kernels.lock", "app.py", "constants.py"):
        shutil.copy(machine.folder / name, tmp_path)
    assert "model.py cannot be found" in verify("kernels.lock")
    (tmp_path / "model.py").write_text(MODEL, "utf-8-sig", newline="\r\n")
    assert "model.py" not in verify("kernels.lock") + verify(machine.wheel)
    (tmp_path / "constants.py").write_text("ONE = 2")
    assert "constants.py differs" in verify("kernels.lock", status=1)
    (tmp_path / "constants.py").write_text("ONE = 1")
    (tmp_path / "model.py").write_text(MODEL.replace("x * 2", "x * 3"))
    for subject in ("kernels.lock", machine.wheel):
        said = verify(subject, status=1)
        assert "changed: the traced source of torch.compile(plain): model.py differs" in said
    commands.cli("prune", "kernels.lock", "--changed", path=machine.path, cwd=tmp_path)
    assert "(plain)" not in commands.cli("list", tmp_path / "kernels.lock").stdout
    assert ": ok;" in verify("kernels.lock")

    (other := tmp_path / "torch-9.9.dist-info").mkdir()
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 9.9\n")
    assert "torch 9.9 is installed" in verify(machine.wheel, status=1)
