"""Answers the `docker` commands that cibuildwheel runs, on a machine with no container engine.

Whichever image is asked for, the container is a chroot with conda-forge's copy of manylinux's
glibc, a shell and one Python. It needs user namespaces, and shares the host's network.
"""

import argparse
import json
import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from sgl_prebuilt.build.toolchain import conda_environment, conda_platform
from sgl_prebuilt.pack.flavours import load_matrix

#: The one that pyproject.toml has cibuildwheel build with.
PYTHON = "3.12"
_TOOLS = ["bash", "coreutils", "libstdcxx", "pip", "tar", "which"]
#: manylinux promises these besides glibc.
_LIBRARIES = ["libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"]
_NETWORK_SETTING = re.compile(r"\w+_proxy|PIP_INDEX_URL", re.I)
_CERTIFICATES, _IMAGE = "/etc/ssl/cert.pem", "/opt/image"
_MOUNT_AND_ENTER = """
while [ "$1" != -- ]; do mount --rbind "$1" "$2" || exit; shift 2; done
shift; exec chroot "$@"
"""


def image() -> Path:
    glibc = load_matrix(Path(__file__).with_name("flavours.json")).glibc
    specs = [*_TOOLS, f"python={PYTHON}", f"sysroot_{conda_platform()}={glibc}"]
    return conda_environment(f"stand-in-python-{PYTHON}-glibc-{glibc}", specs)


def create(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="docker create")
    for option in ("--name", "--platform", "--pull"):
        parser.add_argument(option)
    for option in ("--env", "--volume"):
        parser.add_argument(option, action="append", default=[])
    parser.add_argument("--interactive", action="store_true")
    parser.add_argument("image")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args(arguments)

    tools, root = image(), _root(args.name)
    _lay_out(root, tools)
    volumes = [volume.split(":") for volume in args.volume]
    mounts = []
    for outside, inside in [("/dev",) * 2, ("/proc",) * 2, (str(tools), _IMAGE), *volumes]:
        Path(f"{root}{inside}").mkdir(parents=True)
        mounts += [outside, f"{root}{inside}"]
    passed = (name for name in os.environ if name in args.env or _NETWORK_SETTING.fullmatch(name))
    variables = [f"{name}={os.environ[name]}" for name in passed]
    variables += [f"{n}={_CERTIFICATES}" for n in ("SSL_CERT_FILE", "PIP_CERT")]
    enter = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_AND_ENTER, "sh", *mounts]
    enter += ["--", str(root), "/bin/env", "-i", "HOME=/root", "PATH=/bin", *variables]
    root.with_name("commands.json").write_text(json.dumps({"enter": enter, "start": args.command}))

    tag = f"cp{PYTHON.replace('.', '')}"
    python = f"/opt/python/{tag}-{tag}"
    subprocess.run([*enter, f"{_IMAGE}/bin/python", "-m", "venv", python], check=True)
    subprocess.run([*enter, f"{python}/bin/pip", "install", "--quiet", "build"], check=True)
    (root / "opt/python/cp39-cp39").symlink_to(python)  # cibuildwheel lists files with that one


def _lay_out(root: Path, tools: Path) -> None:
    for folder in ("bin", "etc/ssl", "lib64", "root", "tmp", "usr"):
        (root / folder).mkdir(parents=True)
    for link, target in {"bin/sh": "bash", "usr/bin": "/bin", "lib": "lib64"}.items():
        (root / link).symlink_to(target)
    glibc = tools.glob("*-conda-linux-gnu/sysroot/lib64/*.so*")
    libraries = (*glibc, *(tools / "lib" / name for name in _LIBRARIES))
    for folder, files in (("bin", (tools / "bin").iterdir()), ("lib64", libraries)):
        for file in files:
            (root / folder / file.name).symlink_to(_IMAGE / file.relative_to(tools))
    for name in ("hosts", "resolv.conf"):
        shutil.copy(Path("/etc", name), root / "etc")
    trusted = ssl.get_default_verify_paths().cafile or tools / "ssl/cacert.pem"
    shutil.copy(trusted, f"{root}{_CERTIFICATES}")


def _run(container: str, command: list[str]) -> None:
    commands = json.loads(_root(container).with_name("commands.json").read_text())
    os.execvp("unshare", commands["enter"] + (command or commands["start"]))


def _root(container: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*", container):
        sys.exit(f"{container!r} is no name of a container")
    return Path(tempfile.gettempdir(), f"stand-in-{container}", "root")


def main() -> None:
    match sys.argv[1:]:
        case ["--version"] | ["info"]:
            print(__doc__)
        case ["version", *_]:
            print(json.dumps({side: {"ApiVersion": "1.41"} for side in ("Client", "Server")}))
        case ["image", "inspect", *_]:
            print("linux/" + {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()])
        case ["create", *arguments]:
            create(arguments)
        case ["start", "--attach", "--interactive", container]:
            _run(container, [])
        case ["exec", "-i", container, *command]:
            _run(container, command)
        case ["cp", source, destination]:
            container, folder = source.split(":")
            shutil.copytree(f"{_root(container)}{folder}", destination, dirs_exist_ok=True)
        case ["rm", "--force", "-v", container]:
            shutil.rmtree(_root(container).parent)
        case ["python-path"]:  # not Docker's: lets `make wheel` build with the same Python
            print(image() / "bin/python")
        case _:
            sys.exit(f"the stand-in for docker does not know: {' '.join(sys.argv[1:])}")


if __name__ == "__main__":
    main()
