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
from support.wheel_copy import WheelCopy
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
def url(wheel, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("site")
    assert (
        publish(scratch / "built", WheelCopy(wheel).relabel(f"0.0.1+{FLAVOUR}").save(scratch)) == 0
    )
    assert publish(scratch / "built", wheel, another_flavour(wheel, scratch)) == 0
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


def test_a_page_has_hashes_and_metadata(wheel, tmp_path):
    assert publish(tmp_path, wheel) == 0
    folder = tmp_path / FLAVOUR / "sgl-prebuilt"
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(f"sgl_prebuilt-{sp.__version__}.dist-info/METADATA")
    assert (folder / f"{wheel.name}.metadata").read_bytes() == metadata
    page = (folder / "index.html").read_text()
    link = (
        f"{wheel.name.replace('+', '%2B')}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    )
    assert f'href="{link}"' in page and 'data-requires-python="&gt;=3.10"' in page
    assert f'data-core-metadata="sha256={hashlib.sha256(metadata).hexdigest()}"' in page
    assert '<a href="sgl-prebuilt/">' in (folder.parent / "index.html").read_text()


def test_what_is_published_never_changes(wheel, tmp_path, capsys):
    root, repacked = tmp_path / "site", WheelCopy(wheel).save(tmp_path / "repacked")
    newer = WheelCopy(wheel).relabel(f"99+{FLAVOUR}").save(tmp_path)
    assert publish(root, wheel, repacked) == 1 and not snapshot(root)
    assert publish(root, wheel) == 0
    before = snapshot(root)
    assert publish(root, wheel) == 0 and snapshot(root) == before
    assert publish(root, newer, repacked) == 1 and snapshot(root) == before
    (root / FLAVOUR / "sgl-prebuilt" / wheel.name).unlink()
    assert publish(root, repacked) == 1
    assert capsys.readouterr().err.count("already published with other bytes") == 3
    assert publish(root, wheel) == 0 and snapshot(root) == before


def test_a_damaged_wheel_or_page_is_refused(wheel, tmp_path, capsys):
    copy = WheelCopy(wheel)
    copy.replace("/METADATA", f"+{FLAVOUR}".encode(), b"")
    assert publish(tmp_path / "site", copy.save(tmp_path)) == 1
    assert publish(tmp_path / "site", wheel) == 0
    page = tmp_path / "site" / FLAVOUR / "sgl-prebuilt/index.html"
    page.write_text(page.read_text()[:-20])
    assert publish(tmp_path / "site", wheel) == 1
    errors = capsys.readouterr().err
    assert "does not pass `sgl-prebuilt verify`" in errors and "index.html is truncated" in errors


def test_a_web_server_can_read_the_index_under_any_umask(wheel, tmp_path):
    before = os.umask(0o077)
    try:
        assert publish(tmp_path / "site", wheel) == 0
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


def test_a_full_disk_or_a_kill_leaves_no_stray_file(wheel, tmp_path):
    command = ["prlimit", "--fsize=100000", sys.executable, "-m", "sgl_prebuilt", "index", wheel]
    failed = commands.run(*command, "-o", tmp_path, status=1)
    assert f"{wheel.name}: File too large" in failed.stderr and not snapshot(tmp_path)
    left_by_a_kill = tmp_path / FLAVOUR / "sgl-prebuilt/.sgl-prebuilt.partial"
    left_by_a_kill.touch()
    assert publish(tmp_path, another_flavour(wheel, tmp_path)) == 0
    assert not left_by_a_kill.exists()


def test_metadata_stays_text(wheel, tmp_path):
    copy = WheelCopy(wheel)
    copy.replace("/METADATA", b"Requires-Python: >=3.10", b'Requires-Python: "><script>')
    assert publish(tmp_path, copy.save(tmp_path)) == 0
    assert publish(tmp_path, WheelCopy(wheel).relabel(f"99+{FLAVOUR}").save(tmp_path)) == 0
    page = (tmp_path / FLAVOUR / "sgl-prebuilt/index.html").read_text()
    assert '"&quot;&gt;&lt;script&gt;"' in page and "<script" not in page


def test_the_release_script_keeps_earlier_releases(wheel, tmp_path):
    remote = tmp_path / "remote.git"
    subprocess.run(["git", "init", "--quiet", "--bare", remote], check=True)
    identity = {
        f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    environment = {**os.environ, **identity, "PATH": f"{BIN}:{os.environ['PATH']}"}
    for release in (wheel, another_flavour(wheel, tmp_path), wheel):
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
