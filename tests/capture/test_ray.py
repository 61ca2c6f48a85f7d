"""Real Ray: `ray start` is long gone when a worker compiles, and only the variable is set."""

import json
import os
import subprocess
import tempfile

import psutil
import pytest

from support import commands
from support.environments import APP, make_environment
from support.native_programs import WITHOUT_COMPILERS, write
from support.ports import free_port
from support.triton_programs import report
from support.triton_stubs import TRITON_OF_TORCH, StubMachine

pytestmark = [pytest.mark.toolchain, pytest.mark.slow]
PROGRAM = """
import json, sys

def work():
    from support import inductor_on_cpu
    import module, torch
    torch.compile(scale)(torch.ones(4096))
    return module.answer(), inductor_on_cpu.events

def scale(x):
    return x * 2 + 1

if __name__ == "__main__":
    if sys.argv[1:]:
        import app, ray
        ray.init(sys.argv[1], _node_ip_address="127.0.0.1")
        print(json.dumps(ray.get(ray.remote(app.work).remote())))
    else:
        work()
"""


def test_a_worker_is_served_a_module_and_a_graph(tmp_path_factory, tmp_path):
    machine = StubMachine(tmp_path_factory, TRITON_OF_TORCH, PROGRAM)
    write(machine.folder, {"module.py": APP, "m.c": "int f(void) { return 42; }\n"})
    recorded = report(machine.record())
    python = make_environment(tmp_path / "venv", machine.build())
    commands.run(python, "-m", "pip", "install", "--quiet", "ray")
    port = free_port()
    env = os.environ | machine.env | machine.elsewhere(machine.folder)["env"] | WITHOUT_COMPILERS
    env |= {
        "SGLPREBUILT": "strict",
        "PYTHONPATH": os.pathsep.join(map(str, [machine.folder, *machine.path])),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, keeps its addresses on loopback
    }
    with tempfile.TemporaryDirectory() as home:  # short, since it holds sockets
        env |= {"HOME": home, "RAY_TMPDIR": home}
        head = f"--head --node-ip-address=127.0.0.1 --port={port} --num-cpus=1"
        head += " --disable-usage-stats --include-dashboard=false --object-store-memory=100000000"
        commands.run(python.with_name("ray"), "get-auth-token", "--generate", env=env)
        try:
            subprocess.run([python.with_name("ray"), "start", *head.split()], env=env, check=True)
            driver = commands.run(python, machine.folder / "app.py", f"127.0.0.1:{port}", env=env)
        finally:
            for process in psutil.process_iter(["environ"]):
                if (process.info["environ"] or {}).get("RAY_TMPDIR") == home:
                    process.kill()
    answer, served = json.loads(driver.stdout.splitlines()[-1])
    assert answer == 42 and recorded["launches"] and recorded["timings"]
    assert served == {"launches": recorded["launches"], "tools": [], "timings": 0}
