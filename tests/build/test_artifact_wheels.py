"""Building the wheel of a recording that has artifacts."""

import shlex
import zipfile
from email import message_from_bytes

import pytest

from sgl_prebuilt.build import builder
from sgl_prebuilt.build.recorded.options import recorded_options
from sgl_prebuilt.capture.keeper import Keeper
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.recording import collecting, lockfile
from sgl_prebuilt.recording.journal import Journal
from support.artifacts import (
    CUBIN,
    build,
    for_cpu,
    graph,
    kernels,
    library,
    made,
    module,
    names_in,
    write,
)
from support.commands import FLAVOUR
from support.recordings import add_kernel, command, launch, new_section, write_files
from support.wheel_copy import WheelCopy


@pytest.fixture(autouse=True)
def _no_toolchain(request, monkeypatch, tmp_path):
    if not request.node.get_closest_marker("toolchain"):
        monkeypatch.delenv("SGL_PREBUILT_CUDA", raising=False)
        monkeypatch.setenv("SGL_PREBUILT_CACHE", str(tmp_path / "cache"))
        monkeypatch.delattr(builder, "cuda_toolchain")
        monkeypatch.delattr(builder, "triton_toolchain")


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "kernels.lock"


def headers(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        (path,) = [path for path in archive.namelist() if path.endswith(f".dist-info/{name}")]
        return message_from_bytes(archive.read(path))


def test_artifacts_alone_need_no_toolchain_and_live_side_by_side(lock, capsys):
    write(
        lock,
        module("norm", gpus=[90], packages={"torch": "2.11.0+cu129", "Apache_TVM.ffi": "0.1"}),
        module("norm", gpus=[80], packages={"torch": "2.11.0+cu129", "Apache_TVM.ffi": "0.1"}),
        module("norm", gpus=[80], inputs={"flags": "-O2"}, packages={"torch": "2.11.0+cu128"}),
        graph("softmax"),
        graph("on_cpu", unsupported="it has CPU kernels", python="cp39", packages={"a": "1"}),
    )
    refusal = command(capsys, "build", lock, "-o", lock.parent, status=1)
    assert "cannot be served:\n  on_cpu: it has CPU kernels [a" in refusal
    wheel, _ = build(capsys, lock, "--leave-out", "on_cpu")
    assert wheel.name == "recorded_kernels-1+cu129-py3-none-manylinux_2_28_x86_64.whl"
    required = headers(wheel, "METADATA").get_all("Requires-Dist")
    assert required[1:] == ["apache-tvm-ffi==0.1", "torch==2.11.0"]
    pack = open_pack(wheel)
    assert sorted(found.gpus for found in pack.artifacts("native")) == [[80], [80], [90]]
    assert pack.artifact_file(pack.artifacts("native")[0], "norm.so") == for_cpu(
        library(), "x86_64"
    )
    assert [found.name for found in pack.artifacts("inductor")] == ["softmax"]
    assert (pack.manifest.targets, pack.manifest.compilers) == ([], {})


@pytest.mark.parametrize(
    ("parts", "tag"),
    [
        (lambda: [graph("a", CUBIN)], "py3-none-any"),
        (lambda: [graph("a", python="cp312")], "cp312-none-any"),
        (lambda: [graph("a", python="cp312"), module("b")], "cp312-cp312-manylinux_2_28_x86_64"),
        (
            lambda: [module("a", cpu="aarch64", python="cp313t")],
            "cp313-cp313t-manylinux_2_28_aarch64",
        ),
        (lambda: [module("a", "GLIBC_2.17", "GLIBC_2.28")], "py3-none-manylinux_2_28_x86_64"),
        (lambda: [module("a"), module("b", "GLIBCXX_3.4.32")], "py3-none-manylinux_2_39_x86_64"),
        (lambda: [module("a"), module("b", "GLIBCXX_3.4.99")], "py3-none-linux_x86_64"),
    ],
)
def test_the_tag_is_the_widest_that_is_true(lock, capsys, parts, tag):
    wheel, lines = build(capsys, write(lock, *parts()))
    assert wheel.name.endswith(f"+cu129-{tag}.whl")
    assert headers(wheel, "WHEEL")["Tag"] == tag
    assert headers(wheel, "WHEEL")["Root-Is-Purelib"] == str(tag.endswith("any")).lower()
    assert any("b needs (GLIBCXX_3.4.99" in line for line in lines) == ("-linux" in tag)


def test_an_rpath_is_kept_and_reported(lock, capsys):
    _, lines = build(capsys, write(lock, module("a", rpath="$ORIGIN/lib:/opt/lib")))
    assert [line.partition(". ")[0] for line in lines] == ["warning: /opt/lib is in the RPATH of a"]


def test_equal_inputs_give_equal_bytes(tmp_path, capsys):
    a = write(tmp_path / "a", module("a", packages={"x": "1"}), graph("c"))
    b = write(tmp_path / "b", module("b", packages={"y": "2"}))
    first = build(capsys, a, b)[0].read_bytes()
    assert build(capsys, b, a)[0].read_bytes() == first


def test_leaving_out(lock, capsys):
    write(lock, kernels(), module("a", python="cp311"), module("b", python="cp312"), graph("c"))
    wheel, _ = build(capsys, lock, "--leave-out=a", "--leave-out=Inductor", "--leave-out=scale")
    pack = open_pack(wheel)
    assert "-cp312-" in wheel.name and list(pack.manifest.artifacts) == ["native"]
    assert [found.name for found in pack.artifacts("native")] == ["b"]
    printed = command(capsys, "build", lock, "--leave-out=d", status=1)
    assert "has no d; it has a, b, c, scale" in printed


@pytest.mark.parametrize(
    ("fields", "option", "complaint"),
    [
        ({"unsupported": "why"}, "--exact", "cannot be served:\n  a: why"),
        ({}, "--leave-out=a", "is left to build"),
        ({}, "--vary=a.N", "--vary is for Triton kernels"),
        ({"python": "cp312/../x"}, "--exact", "no tag such as cp312"),
        ({"packages": {"x\nRequires-Dist: y": "1"}}, "--exact", "a wheel cannot require"),
        ({"packages": {"x": "1; os_name == 'nt'"}}, "--exact", "a wheel cannot require"),
        ({"packages": {"x": "1\n"}}, "--exact", "a wheel cannot require"),
    ],
)
def test_refusals(lock, capsys, fields, option, complaint):
    write(lock, graph("a", **fields))
    assert complaint in command(capsys, "build", lock, option, "-o", lock.parent, status=1)
    assert not list(lock.parent.glob("*.whl"))


@pytest.mark.parametrize(
    ("recorded", "cuda", "gpu", "flavour", "warned"),
    [
        (["12.8.93"], None, 90, "cu128", False),
        (["12.6.85", "12.8.61"], None, 90, "cu128", False),
        (["12.4.131"], None, 90, "cu129", False),
        (["13.1.80"], None, 90, "cu130", False),
        (["12.6.85"], None, 100, "cu129", False),
        (["11.8.89"], None, 90, "cu129", True),
        (["13.0.88"], "cu126", 90, "cu126", True),
        (["unknown"], None, 90, "cu129", False),
    ],
)
def test_the_flavour_follows_the_recorded_nvcc(capsys, recorded, cuda, gpu, flavour, warned):
    modules = [module("a", inputs={"nvcc": version}) for version in recorded]
    options = recorded_options(lockfile.merge([kernels(gpu), *modules]), load_matrix(), cuda, None)
    assert options.flavour.name == flavour
    assert ("recorded with CUDA" in capsys.readouterr().err) == warned


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ({"python": "cp311"}, {"python": "cp312"}, "Python"),
        ({"cpu": "aarch64"}, {"cpu": "x86_64"}, "CPU"),
        ({"packages": {"A_b": "1+cu129"}}, {"packages": {"a-b": "2"}}, "version of a-b"),
    ],
)
def test_two_environments_are_refused_with_a_command_that_helps(
    tmp_path, capsys, monkeypatch, old, new, what, files
):
    monkeypatch.chdir(tmp_path)
    parts = [module("old", **old), module("new", **new), graph("any")]
    locks = [write(tmp_path / f"it's {n}", *parts[n::files]) for n in range(files)]
    printed = command(capsys, "build", *locks, status=1)
    assert f"only one {what}, but" in printed and ": old\n" in printed and ": new\n" in printed
    advice = [line for line in printed.splitlines() if ", run: " in line][-1]
    for step in advice.partition(", run: ")[2].split(" && "):
        command(capsys, *shlex.split(step)[1:])
    pruned = locks[0] if files == 1 else tmp_path / "all.lock"
    assert names_in(pruned) == ["any", "new"]
    assert build(capsys, pruned)[0].is_file()


def test_artifacts_of_another_triton_than_the_kernels(lock, capsys):
    write(lock, kernels(), graph("old", packages={"triton": "3.5.0"}))
    printed = command(capsys, "build", lock, status=1)
    assert "triton==3.6.0: scale" in printed and printed.count(", run: ") == 1
    assert f"prune {lock} --package triton==3.5.0\n" in printed


def test_licences_travel_in_the_recording_and_are_noted_once(lock, capsys, monkeypatch):
    files = {
        "my_lib-1.0+cu129.dist-info/METADATA": "Name: my-lib\n",
        "my_lib-1.0+cu129.dist-info/licenses/third/LICENSE": "The terms\n",
        "bare-2.dist-info/METADATA": "Name: bare\n",
        "other-3.dist-info/METADATA": "Name: other\n",
        "other-3.dist-info/COPYING": "Other terms\n",
    }
    write_files(site := lock.parent / "site", files)
    with monkeypatch.context() as recording:
        recording.syspath_prepend(site)
        keeper = Keeper(Journal(lock).paths)
        keeper.keep("native", *made("a", packages={"My.Lib": "1.0+cu129", "bare": "2"}))
        keeper.keep("native", *made("b", packages={"my-lib": "1.0+cu129", "absent": "4"}))
        keeper.keep("native", *made("c", packages={"other": "3"}))
    assert ["The terms" in note.read_text() for note in Journal(lock).files()] == [1, 0, 0]
    collecting.collect(Journal(lock))

    wheel, lines = build(capsys, lock, "--leave-out=c")
    assert lines == [
        "no licence for a: bare-2 has no licence file",
        "no licence for b: the recording lacks that of absent-4",
    ]
    assert headers(wheel, "METADATA").get_all("License-File") == ["my_lib-1.0+cu129/third/LICENSE"]
    copy = WheelCopy(wheel)
    assert copy.files[copy.path_of("/licenses/my_lib-1.0+cu129/third/LICENSE")] == b"The terms\n"
    command(capsys, "prune", lock, "--kernel=a", "--kernel=c")
    assert "The terms" in lock.read_text() and "Other terms" not in lock.read_text()


@pytest.mark.toolchain
def test_kernels_are_lowered_beside_artifacts(lock, capsys):
    add_kernel(section := new_section(), "app.scale", launch(), header=["import triton"])
    write(lock, {"triton": section}, module("a", packages={"triton": "3.6.0"}))
    wheel, _ = build(capsys, lock, "--archs=90a", "--exact", f"--cuda={FLAVOUR}")
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert headers(wheel, "METADATA").get_all("Requires-Dist")[1:] == ["triton==3.6.0"]
    assert "1 compiled variants and 1 artifact match" in command(capsys, "verify", wheel)
    copy = WheelCopy(wheel)
    copy.replace("/METADATA", b"Requires-Dist: triton==3.6.0\n", b"")
    printed = command(capsys, "verify", copy.save(lock.parent / "copy"), status=1)
    assert "does not require triton==3.6.0, which is needed by a, scale_" in printed
