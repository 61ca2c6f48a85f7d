"""Record, build and run, with real Tritons and compilers and a fake GPU."""

import shutil
import struct
from pathlib import Path

import pytest

from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.recording import lockfile
from support import commands
from support.triton_programs import MATRIX, Machine, each_release, report

pytestmark = pytest.mark.toolchain
PROGRAMS = Path(__file__).with_name("programs")


class Bench(Machine):
    """One Triton, a recording made with it, and its wheel."""

    def __init__(self, version, folder, driver):
        super().__init__(folder, driver, version)
        self.recorded = report(self.record("usual tuned in_a_child"))
        self.build("--exact", archs="80,90a")

    def app(self, *prefix, programs=PROGRAMS, **options):
        return super().app(*prefix, programs=programs, **options)


@pytest.fixture(scope="module")
def benches(tmp_path_factory, driver):
    made = {}

    def bench_of(version):
        if version not in made:
            made[version] = Bench(version, tmp_path_factory.mktemp("recording"), driver)
        return made[version]

    return bench_of


@pytest.fixture(params=each_release())
def each_triton(request, benches):
    return benches(request.param)


@pytest.fixture
def bench(benches):
    return benches(MATRIX.triton)


def test_the_pack_has_the_very_cubins_that_the_jit_launched(each_triton):
    pack = open_pack(each_triton.wheel)
    assert pack.manifest.compilers["triton"] == each_triton.version
    shipped = {
        entry.sha256
        for _, target, unit in pack.units()
        for entry in unit.variants.values()
        if target == "sm_90a" and entry.symbol != "copy"
    }
    # The config that lost the tuning is not among them.
    assert shipped == {launch["cubin"] for launch in each_triton.recorded["jit"]}
    assert len(shipped) == 3


def test_an_installed_wheel_serves_every_launch(each_triton, tmp_path):
    site = commands.unpack(each_triton.wheel, tmp_path / "site")
    env = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "PATH": ""}
    steps = "usual tuned in_a_child"
    run = each_triton.app("run", "--strict", steps=steps, path=[site], env=env)
    result = report(run)
    assert (result["jit"], result["timings"]) == ([], 0)
    assert "sgl-prebuilt:" not in run.stderr
    assert not (tmp_path / "cache").exists()
    launches = [(launch["symbol"], launch["grid"]) for launch in result["served"]]
    assert launches == [(x["symbol"], x["grid"]) for x in each_triton.recorded["jit"]]

    first, second, third = (launch["params"] for launch in result["served"][:3])
    assert first[1:6] == list(struct.unpack("<IIIBQ", struct.pack("<iif?d", 32, 1, 0.5, 1, 0.25)))
    assert second[2] == 2**31 - 1
    assert third[0] % 16 == 4
    assert third[2:5] == [2**40, 0x7F800000, 0]  # the JIT also turns 1e300 into infinity


def test_an_unrecorded_launch_falls_back_with_one_warning(each_triton):
    result = each_triton.serve("usual unrecorded untuned", "--exact")
    assert result.stderr.count("falling back") == 2  # one for each kernel
    assert [launch["symbol"] for launch in report(result)["jit"]][:3] == ["mix"] * 3
    assert report(result)["timings"] == 2


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        (
            "unrecorded",
            "Against the nearest one: count is i32 (not a multiple of 16), not i32 (a m",
        ),
        ("untuned", "kernels.product has no autotuning recorded that serves (steps=48"),
        ("usual rebind usual", "kernels.mix has changed since it was recorded"),
    ],
)
def test_strict_names_what_to_record(bench, steps, named):
    result = bench.serve(steps, "--strict", "--exact", status=1)
    assert named in result.stderr
    assert "sgl-prebuilt record" in result.stderr
    assert report(result)["jit"] == []


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("kernels.py", "value * scale", "value / scale", True),
        ("helpers.py", "x + OFFSET", "x - OFFSET", True),
        ("helpers.py", "constexpr(3.0)", "constexpr(3.5)", True),
        ("helpers.py", "return -x", "return -x * 2", True),
        ("kernels.py", "import rsqrt", "import sqrt as rsqrt", True),
        ("kernels.py", "import math\n", "import math\n\n# Other lines move.\n", False),
    ],
)
def test_a_changed_source_is_never_served(bench, tmp_path, file, old, new, stale):
    programs = shutil.copytree(PROGRAMS, tmp_path / "programs")
    text = (programs / file).read_text()
    assert old in text
    (programs / file).write_text(text.replace(old, new))
    result = bench.serve("usual", "--strict", programs=programs, status=int(stale))
    assert len(report(result)["served"]) == (0 if stale else 3)


def test_one_call_in_the_program(bench):
    result = bench.app(steps="one_call usual", env={"WHEEL": str(bench.wheel)})
    assert (len(report(result)["served"]), report(result)["jit"]) == (3, [])


def test_another_triton_is_not_served(benches, bench):
    result = bench.app("run", "--strict", "--pack", benches("3.6.0").wheel, steps="usual", status=1)
    assert f"is from Triton 3.6.0, not {MATRIX.triton}" in result.stderr


def test_what_does_not_fit_a_target_is_excluded_with_its_reason(bench):
    pack = open_pack(bench.wheel)
    excluded = {
        (kernel.partition("_")[0], target): reason
        for kernel, target, unit in pack.units()
        for reason in unit.excluded.values()
    }
    assert excluded.keys() == {("copy", "sm_80")}
    assert "fp8e4nv" in excluded["copy", "sm_80"]

    # The tuned product fits an A100's shared memory, but not that of the others that sm_80 serves.
    result = report(bench.serve("usual tuned", env={"CAPABILITY": "80"}))
    assert (len(result["served"]), result["timings"]) == (5, 0)
    result = report(bench.serve("usual tuned", env={"CAPABILITY": "86"}))
    assert (len(result["served"]), result["timings"]) == (3, 1)  # the JIT drops it too
    result = bench.serve("fp8", "--strict", env={"CAPABILITY": "80"}, status=1)
    assert "kernels.copy is not built for sm_80: Triton cannot compile it" in result.stderr


def test_a_later_run_adds_to_the_recording_even_if_it_is_killed(bench, tmp_path):
    lock = shutil.copy(bench.lock, tmp_path)
    bench.app("record", "-o", lock, steps="usual unrecorded killed", status=137)
    before, after = lockfile.read(bench.lock), lockfile.read(Path(lock))
    assert after["triton"].variant_count == before["triton"].variant_count + 1
    assert lockfile.merge([after, before]) == after


def test_a_run_with_another_triton_loses_nothing(benches, bench, tmp_path):
    lock = Path(shutil.copy(benches("3.6.0").lock, tmp_path))
    result = bench.app("record", "-o", lock, steps="fp8", status=1)
    (aside,) = set(tmp_path.iterdir()) - {lock}
    assert f"do not merge. The new launches are in {aside}" in result.stderr
    assert lock.read_bytes() == benches("3.6.0").lock.read_bytes()
    assert lockfile.read(aside)["triton"].variant_count == 1


def test_what_cannot_be_served_is_named_and_left_out_by_variant(bench, tmp_path):
    lock, steps = tmp_path / "some.lock", "with_a_class with_a_number"
    stderr = bench.app("record", "-o", lock, steps=steps).stderr
    assert "some launches of mark: they need a Python class at compile time (Marker)" in stderr
    refusal = commands.cli("build", lock, "-o", tmp_path, status=1).stderr
    assert "a launch of mark: it needs a Python class" in refusal
    wheel = commands.build(lock, *refusal.rpartition("pass: ")[2].split(), output=tmp_path)
    result = report(bench.app("run", "--pack", wheel, steps=steps))
    assert [len(result[by]) for by in ("served", "jit")] == [1, 1]
    wheel = commands.build(lock, "--leave-out", "mark", output=tmp_path)
    assert not any(unit.variants for _, _, unit in open_pack(wheel).units())


def test_runs_whose_tunings_disagree_are_all_served(bench, tmp_path):
    kept, apart = Path(shutil.copy(bench.lock, tmp_path)), tmp_path / "apart.lock"
    tiles = [
        report(bench.app("record", "-o", lock, steps="misaligned", env={"FIRST_WINS": "1"}))
        for lock in (kept, apart)
    ]
    assert [result["jit"][0]["grid"][0] for result in tiles] == [128, 32]
    wheel = commands.build(bench.lock, apart, "--exact", output=tmp_path)
    for steps, tile in (("tuned", 128), ("misaligned", 32)):
        result = report(bench.app("run", "--strict", "--pack", wheel, steps=steps))
        assert result["served"][0]["grid"][0] == tile


def test_a_closed_terminal_loses_nothing(bench, tmp_path):
    bench.app("record", "-o", tmp_path / "lock", steps="fp8 hang_up", status=129)
    assert lockfile.read(tmp_path / "lock")["triton"].variant_count == 1


def test_a_released_recording_still_builds_and_serves(benches):
    released = commands.TESTS / "released/recording-1.lock"
    bench = benches(lockfile.read(released)["triton"].version)
    wheel = commands.build(released, "--name", "released", "--exact", output=bench.folder)
    result = report(bench.app("run", "--strict", "--pack", wheel, steps="usual tuned in_a_child"))
    assert (len(result["served"]), result["timings"]) == (5, 0)


def test_a_triton_that_is_too_old_is_named_and_the_program_goes_on(bench, tmp_path):
    (tmp_path / "triton.py").write_text('__version__ = "3.5.1"')
    (tmp_path / "app.py").write_text("import triton\nprint('went on')")
    run = "run", "--pack", bench.wheel
    for prefix in (("record", "-o", tmp_path / "lock"), run, (*run, "--strict")):
        status = int("--strict" in prefix)
        ended = bench.app(*prefix, programs=tmp_path, path=[tmp_path], status=status)
        assert "needs triton 3.6 to 3.9, and this is 3.5.1" in ended.stderr
        assert ended.stdout == "went on\n" and "Traceback" not in ended.stderr
