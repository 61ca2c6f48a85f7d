"""Indexes on loopback, as pip and uv see them."""

import functools
import hashlib
import http.server
import os
import subprocess
import sys
import threading
import venv
import zipfile
from pathlib import Path

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt.cli import main
from support import commands
from support.wheel_copy import PACK, WheelCopy
from wheels.audit import ROOT

RELEASE, FLAVOUR = sp.__version__.split("+")
BIN = Path(sys.executable).parent


def publish(root, *wheels):
    return main(["index", *map(str, wheels), "-o", str(root)])


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def another_flavour(wheel, folder):
    """A label that sorts above every real one. With no targets, no cubin can contradict it."""
    copy = WheelCopy(wheel).relabel(f"{RELEASE}+cu999")
    compilers = {"nvcc": "99.9.0", "ptxas": "99.9.0"}
    copy.edit_manifest(lambda m: m.update(flavour="cu999", compilers=compilers, targets=[]))
    return copy.save(folder)


@pytest.fixture(scope="module")
def small(wheel, tmp_path_factory):
    """The wheel with only one kernel, since publishing takes seconds to verify all of them."""
    copy = WheelCopy(wheel)
    copy.edit_manifest(lambda m: m.update(kernels={"kv_store": m["kernels"]["kv_store"]}))
    copy.files = {
        name: data
        for name, data in copy.files.items()
        if not name.startswith(f"{PACK}sm_") or "/kv_store." in name
    }
    path = copy.save(tmp_path_factory.mktemp("small"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"so that a repacked copy has other bytes"
    return path


@pytest.fixture(scope="module")
def url(wheel, small, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("site")
    assert (
        publish(scratch / "built", WheelCopy(small).relabel(f"0.0.1+{FLAVOUR}").save(scratch)) == 0
    )
    assert publish(scratch / "built", wheel, another_flavour(small, scratch)) == 0
    (scratch / "built").rename(scratch / "moved")  # links are relative
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=scratch)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/moved"
        server.shutdown()


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installing(installer, url, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}

    def run(*command):
        result = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    def install(version, flavour=FLAVOUR):
        (tmp_path / "pins.txt").write_text(f"sgl-prebuilt=={version}")
        if installer == "uv":
            command = [BIN / "uv", "pip", "sync", "--python", python, "pins.txt"]
        else:
            command = [
                sys.executable,
                "-m",
                "pip",
                "--python",
                python,
                "install",
                "--no-deps",
                "-r",
                "pins.txt",
            ]
        changed = "nstalled" in run(*command, "--index-url", f"{url}/{flavour}/")
        return run(python, "-m", "sgl_prebuilt", "--version").split()[1], changed

    assert install(sp.__version__) == (sp.__version__, True)
    assert install(sp.__version__) == (sp.__version__, False)
    assert install(RELEASE, "cu999") == (sp.__version__, False), "a plain pin keeps the flavour"
    assert ": ok;" in run(python, "-m", "sgl_prebuilt", "verify")
    assert install(f"0.0.1+{FLAVOUR}") == (f"0.0.1+{FLAVOUR}", True), "earlier releases stay"
    assert install(RELEASE) == (sp.__version__, True), "an index has one flavour"


def test_a_page_has_hashes_and_metadata(small, tmp_path):
    assert publish(tmp_path, small) == 0
    folder = tmp_path / FLAVOUR / "sgl-prebuilt"
    with zipfile.ZipFile(small) as archive:
        metadata = archive.read(f"sgl_prebuilt-{sp.__version__}.dist-info/METADATA")
    assert (folder / f"{small.name}.metadata").read_bytes() == metadata
    page = (folder / "index.html").read_text()
    link = (
        f"{small.name.replace('+', '%2B')}#sha256={hashlib.sha256(small.read_bytes()).hexdigest()}"
    )
    assert f'href="{link}"' in page and 'data-requires-python="&gt;=3.10"' in page
    assert f'data-core-metadata="sha256={hashlib.sha256(metadata).hexdigest()}"' in page
    assert '<a href="sgl-prebuilt/">' in (folder.parent / "index.html").read_text()


def test_what_is_published_never_changes(small, tmp_path, capsys):
    root, repacked = tmp_path / "site", WheelCopy(small).save(tmp_path / "repacked")
    newer = WheelCopy(small).relabel(f"99+{FLAVOUR}").save(tmp_path)
    assert publish(root, small, repacked) == 1 and not snapshot(root)
    assert publish(root, small) == 0
    before = snapshot(root)
    assert publish(root, small) == 0 and snapshot(root) == before
    assert publish(root, newer, repacked) == 1 and snapshot(root) == before
    (root / FLAVOUR / "sgl-prebuilt" / small.name).unlink()
    assert publish(root, repacked) == 1
    assert capsys.readouterr().err.count("already published with other bytes") == 3
    assert publish(root, small) == 0 and snapshot(root) == before


def test_a_damaged_wheel_or_page_is_refused(small, tmp_path, capsys):
    copy = WheelCopy(small)
    copy.replace("/METADATA", f"+{FLAVOUR}".encode(), b"")
    assert publish(tmp_path / "site", copy.save(tmp_path)) == 1
    assert publish(tmp_path / "site", small) == 0
    page = tmp_path / "site" / FLAVOUR / "sgl-prebuilt/index.html"
    page.write_text(page.read_text()[:-20])
    assert publish(tmp_path / "site", small) == 1
    errors = capsys.readouterr().err
    assert "does not pass `sgl-prebuilt verify`" in errors and "index.html is truncated" in errors


def test_a_web_server_can_read_the_index_under_any_umask(small, tmp_path):
    before = os.umask(0o077)
    try:
        assert publish(tmp_path / "site", small) == 0
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


def test_a_full_disk_or_a_kill_leaves_no_stray_file(small, tmp_path):
    command = ["prlimit", "--fsize=100000", sys.executable, "-m", "sgl_prebuilt", "index", small]
    failed = commands.run(*command, "-o", tmp_path, status=1)
    assert f"{small.name}: File too large" in failed.stderr and not snapshot(tmp_path)
    left_by_a_kill = tmp_path / FLAVOUR / "sgl-prebuilt/.sgl-prebuilt.partial"
    left_by_a_kill.touch()
    assert publish(tmp_path, another_flavour(small, tmp_path)) == 0
    assert not left_by_a_kill.exists()


def test_metadata_stays_text(small, tmp_path):
    copy = WheelCopy(small)
    copy.replace("/METADATA", b"Requires-Python: >=3.10", b'Requires-Python: "><script>')
    assert publish(tmp_path, copy.save(tmp_path)) == 0
    assert publish(tmp_path, WheelCopy(small).relabel(f"99+{FLAVOUR}").save(tmp_path)) == 0
    page = (tmp_path / FLAVOUR / "sgl-prebuilt/index.html").read_text()
    assert '"&quot;&gt;&lt;script&gt;"' in page and "<script" not in page


def test_the_release_script_keeps_earlier_releases(small, tmp_path):
    remote = tmp_path / "remote.git"
    subprocess.run(["git", "init", "--quiet", "--bare", remote], check=True)
    identity = {
        f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    environment = {**os.environ, **identity, "PATH": f"{BIN}:{os.environ['PATH']}"}
    for release in (small, another_flavour(small, tmp_path), small):
        subprocess.run(
            [ROOT / "wheels/update_index.sh", remote, "pages", release], env=environment, check=True
        )
    files = subprocess.check_output(
        ["git", "-C", remote, "ls-tree", "-r", "--name-only", "pages"], text=True
    )
    assert [name.split("/")[0] for name in files.split() if name.endswith(".whl")] == [
        FLAVOUR,
        "cu999",
    ]


def test_the_builder_goes_into_every_flavours_index(small, builder, tmp_path, capsys):
    index = tmp_path / "index"
    assert publish(index, builder) == 1 and "has no flavour yet" in capsys.readouterr().err
    assert publish(index, small) == publish(index, another_flavour(small, tmp_path), builder) == 0
    for flavour in (FLAVOUR, "cu999"):
        assert builder.name in (index / flavour / "sgl-prebuilt-build/index.html").read_text()
    damaged = WheelCopy(builder)
    damaged.replace("/hatch_hook.py", b"import", b"export")
    assert publish(index, damaged.save(tmp_path, update_record=False)) == 1
    assert "hatch_hook.py" in capsys.readouterr().err
