"""Graphs with Inductor's C++ code, which compute real results here."""

import platform

import pytest

from sgl_prebuilt.recording import lockfile
from support import commands
from support.programs import Program, hits

SOURCE = """
import torch

def layer(x, w):
    return torch.relu(x @ w).softmax(-1).to(torch.float16) * 3  # PLANTED_REMARK

def go(function=layer, rows=64, **options):
    torch._dynamo.reset()
    torch.manual_seed(0)
    values = torch.compile(function, options=options)(torch.randn(rows, 32), torch.randn(32, 48))
    result(values.detach().numpy().tobytes())

def train():
    torch.manual_seed(0)
    x = torch.randn(64, requires_grad=True)
    block = lambda x: torch.nn.functional.dropout(x.sin(), 0.5)
    step = lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    torch.compile(step)(x).backward(torch.ones(64))
    result(x.grad.numpy().tobytes())

def without(*features):
    for feature in features:
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

def save(path):
    torch._dynamo.config.enable_aot_compile = True
    compiled = torch.compile(lambda x: x.cos() + 1, fullgraph=True)
    compiled.aot_compile(((torch.ones(8),), {})).save_compiled_function(path)

def load(path):
    with open(path, "rb") as file:
        result(torch.compiler.load_compiled_function(file)(torch.ones(8)).numpy().tobytes())
"""
STEPS = "go()", "train()"
#: It keeps torch from trying a compiler on each of the instruction sets that this CPU has.
AVX2 = "without('avx512','amx_tile')"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instructions")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    program = Program(tmp_path_factory.mktemp("cpp"), SOURCE, env={"OMP_NUM_THREADS": "2"})
    program.recorded = program.record(AVX2, *STEPS)
    assert "cannot serve" not in program.recorded.stderr
    program.build()
    return program


def test_a_model_and_a_training_step_are_served_on_this_or_a_better_cpu(program):
    served = program.serve(*STEPS)
    assert served.results == program.recorded.results and len(served.results) == 2
    assert hits(served, "inductor") == 3 and not hits(served, "native")
    assert not any("native" in found.inputs["commands"] for found in program.artifacts("native"))


@on_x86
def test_a_cpu_without_the_instructions_is_a_miss(program):
    (miss,) = program.serve("without('avx512','amx_tile','avx2')", "go()", status=1).results
    assert "the CPU's instruction set is scalar, not avx2" in miss


def test_code_for_other_threads_or_sizes_is_a_miss(program):
    threads, size = program.serve("torch.set_num_threads(1);go()", "go(rows=3)", status=1).results
    assert "the number of CPU threads is 1, not 2" in threads
    assert "x is float32[3, 32] (recorded: [64, 32])" in size


@pytest.mark.slow
def test_recording_for_other_threads_too_keeps_the_shortcut(program, tmp_path):
    other = Program(tmp_path, SOURCE, env={"OMP_NUM_THREADS": "1"})
    other.lock.write_bytes(program.lock.read_bytes())
    run = other.record(AVX2, "go()")
    assert len(other.artifacts("native")) > len(program.artifacts("native"))
    assert "(layer) is traced at each start" not in run.stderr


def test_without_a_compiler_a_missed_graph_runs_eagerly_and_is_reported_once(program):
    steps = "go(rows=3)", "go(rows=5)", "go(lambda x, w: (x @ w).erf())", "go()"
    served = program.serve(*steps, flags=())
    eager = program.alone(*steps[:3], env={"TORCH_COMPILE_DISABLE": "1"})
    assert served.results == [*eager.results, program.recorded.results[0]]
    assert served.stderr.count("sgl-prebuilt: running it eagerly") == 2
    assert served.summary["totals"] == {"hit": 1, "miss": 2, "allowed": 0}


def test_prune_removes_a_graph_with_its_modules(program, tmp_path):
    lock = tmp_path / "copy.lock"
    lock.write_bytes(program.lock.read_bytes())
    commands.cli("prune", lock, "--kernel=torch.compile(*")
    assert program.artifacts("native") and "native" not in lockfile.read(lock)


@pytest.mark.slow
def test_a_cpp_wrapper_and_the_programs_own_file_are_served(tmp_path):
    program, file = Program(tmp_path, SOURCE), tmp_path / "function.bin"
    steps = "go(cpp_wrapper=True)", f"load('{file}')"
    alone = program.alone(f"save('{file}')", *steps)
    assert program.record(*steps).results == alone.results
    program.build()
    assert program.serve(*steps).results == alone.results and len(alone.results) == 2
