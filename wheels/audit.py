"""Audits a freshly built wheel, and writes it to a folder under its manylinux tag."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt.errors import Error
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.verify import verify_wheel

ROOT = Path(__file__).resolve().parent.parent
MAX_WHEEL_BYTES = 20_000_000


def leaked_paths(wheel: Path, folders: list[Path]) -> list[str]:
    """Compiled files that name a folder of the machine that built them."""
    with zipfile.ZipFile(wheel) as archive:
        compiled = [
            name for name in archive.namelist() if "/_pack/" in name or name.endswith(".so")
        ]
        return [
            f"{name} contains the build path {folder}"
            for name in compiled
            for folder in folders
            if bytes(folder) + b"/" in archive.read(name)
        ]


def audit(wheel: Path, output: Path) -> Path:
    glibc = load_matrix(ROOT / "wheels/flavours.json").glibc
    policy = f"manylinux_{glibc.replace('.', '_')}_{platform.machine()}"
    with tempfile.TemporaryDirectory() as scratch:
        _run("auditwheel", "repair", "--plat", policy, "--only-plat", "-w", scratch, wheel)
        (tagged,) = Path(scratch).glob("*.whl")
        _run("abi3audit", "--strict", tagged)
        problems = verify_wheel(tagged).problems
        problems += leaked_paths(tagged, [ROOT, cache_root(), Path(tempfile.gettempdir())])
        if tagged.stat().st_size >= MAX_WHEEL_BYTES:
            problems.append(f"it has {tagged.stat().st_size} bytes; the limit is {MAX_WHEEL_BYTES}")
        if problems:
            raise Error("\n".join([f"{tagged.name} failed its audit:", *problems]))
        output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(tagged, output / tagged.name))


def _run(tool: str, *arguments: str | Path) -> None:
    result = subprocess.run(
        [sys.executable, "-m", tool, *arguments], capture_output=True, text=True
    )
    if result.returncode != 0:
        raise Error(f"{tool} refused the wheel:\n{result.stdout}{result.stderr}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    os.umask(0o022)  # auditwheel unpacks the wheel, and packs its folders with the modes they got
    try:
        audited = audit(args.wheel, args.output)
    except Error as error:
        sys.exit(f"error: {error}")
    print(f"Audited {audited} ({audited.stat().st_size / 1e6:.1f} MB)")
