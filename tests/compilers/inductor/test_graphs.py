"""Real Inductor and Triton, with kernels for sm_90 that are launched on a fake GPU."""

import pytest

from support import commands
from support.triton_programs import Machine, report
from support.triton_stubs import TRITON_OF_TORCH, StubMachine, misses

pytestmark = pytest.mark.toolchain
PROGRAM = """
import concurrent.futures, os, sys, tempfile
from types import SimpleNamespace
from support import inductor_on_cpu
import torch, triton, triton.language as tl
from sgl_prebuilt import UnsupportedError

def twin(x):  # another graph, with the kernel of `scale`
    return x * 2 + 1, x.view(2, -1)

def scale(x):
    return x * 2 + 1

def guarded(x):
    return x * 3 if len(x) > 100 else x * 3

def layer(x, w):
    return (torch.relu(x @ w) * 2).sum(-1)

def go(function=scale, size=4096, dynamic=False, **options):
    torch.compile(function, dynamic=dynamic, options=options)(torch.ones(size))

def tuned():
    options = {"max_autotune": True, "coordinate_descent_tuning": True}
    options["max_autotune_gemm_backends"] = "ATEN,TRITON"
    torch.compile(layer, options=options)(torch.ones(256, 64), torch.ones(64, 2048))

def two_templates():
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    class OnePerProduct(InductorChoices):
        def get_template_configs(self, inputs, *args, **kwargs):
            warps = inputs.mnk_hinted()[2] // 32
            found = super().get_template_configs(inputs, *args, **kwargs)
            return [choice for choice in found if choice.log_info["num_warps"] == warps][:1]

    V.set_choices_handler(OnePerProduct())
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    products = torch.compile(lambda x, a, b: x @ a @ b, options=options)
    products(torch.ones(256, 64), torch.ones(64, 128), torch.ones(128, 256))

def train(dynamic=False):
    x = torch.ones(512, requires_grad=True)
    return torch.compile(lambda x: x.sin().sum(), dynamic=dynamic)(x)

def padded(size=101):
    from torch._inductor.fx_passes import pad_mm
    pad_mm.check_device = pad_mm.is_mm_compute_bound = lambda *_: True
    pad_mm._pad_pass_measured = pad_mm.has_triton_for_device = lambda device: True  # torch 2.16
    pad_mm.get_do_bench = lambda *_: lambda call: inductor_on_cpu.time_launches(None, call)
    torch._functorch.config.enable_autograd_cache = False
    torch.compile(layer, dynamic=False)(torch.ones(size, size), torch.ones(size, size))

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.jit
def double(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at))

def own_kernel(x):
    y = x + torch.tensor([float(n) for n in range(4096)])
    double[lambda meta: (4096 // meta["BLOCK"],)](y)
    return y

def composite(body=torch.sin):
    library = torch.library.Library("own", "DEF")
    library.define("act(Tensor x) -> Tensor")
    library.impl("act", lambda x: body(x), "CompositeImplicitAutograd")
    go(lambda x: torch.ops.own.act(x))

def with_default_dtype(dtype):
    x = torch.ones(4096)
    torch.set_default_dtype(dtype)
    try:
        torch.compile(scale, dynamic=False)(x)
    finally:
        torch.set_default_dtype(torch.float32)

def unpacked():
    x, folder = torch.ones(8, 8), tempfile.mkdtemp(dir=os.path.dirname(__file__)) + "/graph"
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: (x @ x,))(x)
    compiled = torch._inductor.standalone_compile(graph, [x], dynamic_shapes="from_example_inputs")
    compiled.save(path=folder, format="unpacked")
    loaded = torch._inductor.CompiledArtifact.load(path=folder, format="unpacked")
    print("sum", loaded(x)[0].sum().item())

def bundled(body=torch.cos):
    def backend(graph, inputs):
        options = {"dynamic_shapes": "from_graph", "aot": True}
        compiled = torch._inductor.standalone_compile(graph, inputs, **options)
        inductor_on_cpu.events["launches"].clear()  # those of tuning
        return compiled
    torch.compile(lambda x: body(x) * 5, backend=backend, dynamic=True)(torch.ones(4096))

def uncached(op=torch.ops.aten.exp):
    def swap(graph):  # with no `uuid`, which torch's key needs
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = op.default
    go(lambda x: x.tanh(), post_grad_custom_post_pass=swap)

def checkpointed():
    block = lambda x: torch.nn.functional.dropout(x.sin(), 0.5)
    step = lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
    options = {"fallback_random": True}  # which keeps the generator's state in the graph
    torch.compile(step, options=options)(torch.ones(64, requires_grad=True)).sum().backward()

def save(path):
    torch._dynamo.config.enable_aot_compile = True
    compiled = torch.compile(scale, fullgraph=True).aot_compile(((torch.ones(4096),), {}))
    compiled.save_compiled_function(path)

def load(path):
    with open(path, "rb") as file:
        torch.compiler.load_compiled_function(file)(torch.ones(4096))

def native_module():
    import ctypes, subprocess
    folder = os.environ["TVM_FFI_CACHE_DIR"]
    script = f"/bin/mkdir -p {folder}; cd {folder}; echo 'int f() {{ return 7; }}' > m.c"
    subprocess.run(f"{script}; gcc -shared m.c -o m.so", shell=True, check=True)
    print("native", ctypes.CDLL(f"{folder}/m.so").f())

def move_caches():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=os.path.dirname(__file__))
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=os.path.dirname(__file__))

def on_gpu(name):
    # Inductor's key and ours each ask for its name.
    import torch._inductor.compile_fx
    from sgl_prebuilt.compilers.inductor import describing
    torch._inductor.codecache.CacheBase.get_system = lambda: {"device": name, "hash": name}
    cuda = SimpleNamespace(is_available=lambda: True, get_device_name=lambda: name)
    cuda.get_device_capability, cuda._is_in_bad_fork = lambda: (9, 0), lambda: False
    describing.torch = SimpleNamespace(**vars(torch) | {"cuda": cuda})

def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(function, cpu_backend="triton").result()

for step in sys.argv[1:]:
    try:
        eval(step)
    except UnsupportedError:
        pass
    torch._dynamo.reset()
"""
IN_WORKERS = """
import sys
if "compile_worker" in " ".join(sys.orig_argv):
    from torch._inductor.runtime import triton_helpers
    triton_helpers.set_driver_to_gpu = lambda: None
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = StubMachine(tmp_path_factory, "3.6.0", PROGRAM)
    machine.recorded = report(machine.record("go()"))
    machine.install()
    return machine


@pytest.fixture
def fresh(tmp_path_factory):
    return StubMachine(tmp_path_factory, TRITON_OF_TORCH, PROGRAM)


def served_as_recorded(machine, steps, recorded, folder):
    run = machine.serve(steps, "--strict", **machine.elsewhere(folder))
    assert recorded["launches"]
    assert report(run) == {"launches": recorded["launches"], "tools": [], "timings": 0}
    return run


def test_a_graph_is_served_as_it_was_tuned_and_a_changed_one_is_a_miss(machine, tmp_path):
    assert machine.recorded["timings"] > 1
    assert len(machine.artifacts("triton_cache")) == 1  # the winner, and no stub
    steps = "torch.set_num_threads(3) go() go(size=100) go(max_fusion_size=3) "
    steps += "with_default_dtype(torch.bfloat16) go(lambda*x:x[0]+1) "
    steps += "setattr(scale,'__code__',(lambda*x:x[0]-1).__code__.replace(co_name='scale')) go() "
    steps += "go(guarded,cpu_backend='cpp')"
    run = machine.serve(steps, "--strict", **machine.elsewhere(tmp_path), status=1)
    assert report(run) == {"launches": machine.recorded["launches"], "tools": [], "timings": 0}
    causes = [
        "(scale) was not recorded at these sizes: x is float32[100] (recorded: [4096])",
        "config.max_fusion_size is 3, not 64",
        "default_dtype is torch.bfloat16, not torch.float32",
        "torch.compile(<lambda>) is in no pack",
        "is not as recorded: the graph differs.",
        "torch.compile(guarded) is in no pack",
    ]
    for cause, line in zip(causes, misses(run), strict=True):
        assert cause in line


def test_an_edited_custom_op_is_a_miss(fresh, tmp_path):
    recorded = report(fresh.record("composite()"))
    fresh.install()
    served_as_recorded(fresh, "composite()", recorded, tmp_path)
    (miss,) = misses(fresh.serve("composite(torch.cos)", "--strict", status=1))
    assert "the graph differs" in miss


def test_a_program_can_still_save_a_graph_to_its_own_folder(fresh):
    assert "sum 512.0" in fresh.record("unpacked()").stdout


@pytest.mark.slow
def test_a_graph_and_a_native_module_are_served_from_one_rebuilt_wheel(fresh, tmp_path):
    steps = "native_module() go()"
    recorded = report(fresh.record(steps))
    assert [module.name for module in fresh.artifacts("native")] == ["m"]
    fresh.build("--rebuild", path=fresh.path)
    assert "native 7" in served_as_recorded(fresh, steps, recorded, tmp_path).stdout


def test_max_autotune_is_served_with_only_its_winners(fresh, tmp_path):
    recorded = report(fresh.record("tuned()"))
    assert any("_tem_" in launch["symbol"] for launch in recorded["launches"])
    kernels = [found for found in fresh.artifacts("triton_cache") if found.origin == "Inductor"]
    assert len(kernels) == len(recorded["launches"]) < recorded["timings"]
    fresh.install()
    served_as_recorded(fresh, "tuned()", recorded, tmp_path)


@pytest.mark.slow
def test_each_template_of_a_graph_keeps_its_own_config(fresh, tmp_path):
    recorded = report(fresh.record("two_templates()"))
    assert [launch["threads"] for launch in recorded["launches"]] == [64, 128]
    fresh.install()
    served_as_recorded(fresh, "two_templates()", recorded, tmp_path)


def test_workers_kernels_and_launcher_stubs_are_recorded(fresh, tmp_path):
    steps = "torch._inductor.async_compile.AsyncCompile.wait_pool_ready() "
    steps += "go(use_static_cuda_launcher=False)"
    fresh.env["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    (tmp_path / "startup").mkdir()
    (tmp_path / "startup/sitecustomize.py").write_text(IN_WORKERS)
    fresh.path.append(tmp_path / "startup")
    recorded = report(fresh.record(f"__import__('torch._inductor.async_compile') {steps}"))
    assert recorded["launches"][0]["launcher"] == "stub"
    assert not any("ptxas" in tool for tool in recorded["tools"])  # the workers ran it
    fresh.install()
    served_as_recorded(fresh, "go(use_static_cuda_launcher=False)", recorded, tmp_path)


def test_a_warm_cache_hides_nothing_and_recording_again_keeps_the_tuning(fresh, tmp_path):
    steps = "go(coordinate_descent_tuning=True) train().backward()"
    plain = report(fresh.app(steps=steps))
    assert report(fresh.record(steps))["launches"] == plain["launches"]
    before = fresh.lock.read_bytes()
    other = {"SMALLEST_WINS": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    again = report(fresh.record(steps, env=other))
    assert (again["launches"], again["timings"]) == (plain["launches"], 0)
    assert fresh.lock.read_bytes() == before
    fresh.install()
    served_as_recorded(fresh, steps, plain, tmp_path)


def test_a_programs_own_kernel_constants_threads_and_cache_folders(fresh, tmp_path):
    steps = "move_caches() go(own_kernel) move_caches() in_thread(go)"
    recorded = report(fresh.record(steps))
    assert any(launch["symbol"].startswith("double") for launch in recorded["launches"])
    fresh.install()
    served_as_recorded(fresh, steps, recorded, tmp_path)


@pytest.mark.slow
def test_each_gpu_has_its_own_tuning_and_another_is_a_miss(fresh):
    first = report(fresh.record("on_gpu('H100') go()"))
    smallest = {"SMALLEST_WINS": "1", "TORCHINDUCTOR_CACHE_DIR": str(fresh.folder / "other")}
    second = report(fresh.record("on_gpu('H200') go()", env=smallest))
    assert first["launches"] != second["launches"]
    fresh.install()
    for name, recorded in (("H100", first), ("H200", second)):
        served = report(fresh.serve(f"on_gpu('{name}') go()", "--strict"))
        assert served["launches"] == recorded["launches"]
    (miss,) = misses(fresh.serve("on_gpu('GH200') go()", "--strict", status=1))
    assert "the GPU is GH200, not H" in miss


@pytest.mark.slow
def test_a_product_is_not_timed_again_to_decide_on_padding(fresh, tmp_path):
    recorded = report(fresh.record("padded()"))
    assert any("decision.json" in found.files for found in fresh.artifacts("inductor"))
    fresh.install()
    served_as_recorded(fresh, "padded()", recorded, tmp_path)
    assert "to decide on padding" in misses(fresh.serve("padded(103)", "--strict", status=1))[0]


def test_other_sizes_are_served_within_the_guards_and_an_unlaunched_kernel_is_a_miss(fresh):
    # With dynamic sizes, the backward graph is compiled together with the forward one.
    recorded = report(fresh.record("go(guarded,dynamic=True) train(True)"))
    fresh.install()
    steps = "go(guarded,777,True) go(guarded,50,True) train(True).backward()"
    run = fresh.serve(steps, "--strict", status=1)
    assert [launch["cubin"] for launch in report(run)["launches"]] == [
        launch["cubin"] for launch in recorded["launches"]
    ]
    other_size, miss = misses(run)
    assert "x is float32[50] (recorded: [101 or more])" in other_size
    assert "_cos_" in miss and "was not launched when its graph was recorded" in miss


@pytest.mark.parametrize("allowed", ["torch.compile", "triton_*", "torch.compile(scale)"])
def test_an_allowed_graph_compiles_and_is_tuned(machine, allowed, tmp_path):
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    run = machine.serve("go(size=9000)", "--strict", "--allow", allowed, env=cold)
    assert report(run)["timings"] and "falling back" not in run.stderr


def test_an_allowed_graph_covers_its_workers_and_no_other_graph(machine, tmp_path):
    steps = "__import__('torch._inductor.async_compile') "
    steps += "torch._inductor.async_compile.AsyncCompile.use_process_pool() "
    steps += "torch._inductor.async_compile.AsyncCompile.wait_pool_ready() "
    steps += "go(size=9000,coordinate_descent_tuning=True) go(guarded)"
    (tmp_path / "sitecustomize.py").write_text(IN_WORKERS)
    flags = "--strict", "--allow", "torch.compile(scale)", "--summary"
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    run = machine.serve(steps, *flags, env=env, path=[tmp_path], status=1)
    assert report(run)["timings"] and "0 hits, 1 miss, 1 allowed" in run.stderr
    assert misses(run)[0].startswith("  torch.compile(guarded) is in no pack")


@pytest.mark.slow
def test_prune_removes_a_graph_whole_and_keeps_what_another_shares(fresh, tmp_path):
    def names():
        return {
            found.name for kind in ("inductor", "triton_cache") for found in fresh.artifacts(kind)
        }

    shared, own = (
        launch["symbol"] for launch in report(fresh.record("go() go(guarded)"))["launches"]
    )
    recorded = report(fresh.record("go(twin)"))
    assert [launch["symbol"] for launch in recorded["launches"]] == [shared]
    graphs = "--kernel=torch.compile(scale)", "--kernel=torch.compile(guarded)"
    assert f"removed {own} [" in commands.cli("prune", fresh.lock, *graphs).stdout
    assert names() - {"the digest of torch"} == {"torch.compile(twin)", shared}
    fresh.install()
    served_as_recorded(fresh, "go(twin)", recorded, tmp_path)


def test_a_missed_graph_warns_once_and_is_recorded(machine, tmp_path):
    lock = tmp_path / "misses.lock"
    run = machine.serve("go() go(lambda*x:x[0].exp())", "--record-misses", lock)
    assert run.stderr.count("falling back to the JIT: torch.compile(<lambda>)") == 1
    assert run.stderr.count("sgl-prebuilt: falling back") == 1
    names = {found.name for found in machine.artifacts("inductor", lock)}
    assert names - {"the digest of torch"} == {
        "torch.compile(<lambda>)",
        report(run)["launches"][1]["symbol"],
    }


def test_graphs_that_torchs_cache_does_not_hold_are_served(fresh, tmp_path):
    steps = "bundled() go(guarded,fx_graph_cache=False) uncached() checkpointed()"
    run = fresh.record(steps)
    assert "cannot serve" not in run.stderr and "Inductor does not cache it" in run.stderr
    fresh.install()
    served_as_recorded(fresh, steps, report(run), tmp_path)
    changed = fresh.serve("bundled(torch.sin) uncached(torch.ops.aten.cos)", "--strict", status=1)
    assert [miss.split()[0] for miss in misses(changed)] == [
        "torch.compile(graph)",
        "torch.compile(<lambda>)",
    ]


@pytest.mark.slow
def test_a_graph_in_the_programs_own_file_is_served(fresh, tmp_path):
    fresh.app(steps=f"save('{tmp_path}/function')")
    steps = f"load('{tmp_path}/function')"
    recorded = report(fresh.record(steps))
    fresh.install()
    served_as_recorded(fresh, steps, recorded, tmp_path)


def test_a_torch_without_a_hooked_name_is_refused_only_when_it_compiles(machine, tmp_path):
    edit = (
        "import concurrent",
        "import torch._inductor.codecache as c; del c.LocalCache.lookup\nimport concurrent",
    )
    options = machine.elsewhere(tmp_path, edit)
    machine.serve("__import__('torch._inductor.compile_fx')", "--strict", **options)
    (miss,) = misses(machine.serve("go()", "--strict", **options, status=1))
    assert "needs torch._inductor.codecache.LocalCache.lookup, which torch" in miss


def test_dynamo_compiles_the_same_frames_when_recording_and_serving(tmp_path, driver):
    machine = Machine(tmp_path, driver, "3.6.0")
    machine.write("""
        import torch
        from torch._dynamo.utils import counters

        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            tl.store(out + tl.arange(0, BLOCK), 1)

        @torch.compiler.disable(recursive=False)
        def launch():
            fill.run(out, 64, grid=(1,), warmup=False)

        out = tensor()
        torch.compile(lambda: launch(), backend="eager")()
        print(counters["frames"]["total"])
    """)
    recorded = machine.record()
    machine.build()
    served = machine.serve("", "--strict")
    assert len(report(served)["served"]) == 1
    assert recorded.stdout.splitlines()[0] == served.stdout.splitlines()[0]
