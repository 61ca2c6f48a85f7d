"""Artifacts made from tiny libraries, and recordings that hold them."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.artifacts.section import ArtifactSection
from support.recordings import add_kernel, command, launch, new_section

#: The start of a cubin: an ELF file whose machine is a GPU.
CUBIN = b"\x7fELF\x02\x01" + bytes(12) + (190).to_bytes(2, "little")


@cache
def library(*versions, rpath=None):
    """It needs libtvm_ffi.so, and these symbol versions of it, such as "GLIBCXX_3.4.32"."""
    calls = [f"f{number}" for number in range(len(versions) + 1)]
    script = "".join(f"{v} {{ global: {f}; }};" for v, f in zip(versions, calls, strict=False))
    with tempfile.TemporaryDirectory() as folder:

        def link(name, source, *flags):
            gcc = ["gcc", "-shared", "-fPIC", "-nostdlib", "-s", "-o", name, "-xc", "-", *flags]
            subprocess.run(gcc, input=source, text=True, cwd=folder, check=True)
            return Path(folder, name).read_bytes()

        Path(folder, "versions").write_text(script or "{ global: *; };")
        link(
            "libtvm_ffi.so",
            "".join(f"void {f}() {{}}" for f in calls),
            "-Wl,--version-script=versions",
        )
        source = "".join(f"void {f}(); void call_{f}() {{ {f}(); }}" for f in calls)
        return link("a.so", source, "-L.", "-ltvm_ffi", *([f"-Wl,-rpath,{rpath}"] if rpath else []))


def for_cpu(binary, cpu):
    machine = {"x86_64": 62, "aarch64": 183, "riscv64": 243}[cpu]
    return binary[:18] + machine.to_bytes(2, "little") + binary[20:]


def made(name, files=None, origin="tvm-ffi", others=(), **fields):
    """The arguments of `Context.note`. By default it is one module for x86_64."""
    files = {f"{name}.so": for_cpu(library(), "x86_64")} if files is None else files
    digests = {file: digest(data) for file, data in files.items()}
    return Artifact(name, name, origin, digests, **fields), [*files.values(), *others]


def module(name, *versions, cpu="x86_64", rpath=None, **fields):
    binary = for_cpu(library(*versions, rpath=rpath), cpu)
    return {"native": ArtifactSection.of(*made(name, {f"{name}.so": binary}, **fields))}


def graph(name, data=b"pickle", **fields):
    return {"inductor": ArtifactSection.of(*made(name, {"fx/entry": data}, "Inductor", **fields))}


def kernels(gpu=90):
    add_kernel(section := new_section(), "app.scale", launch(gpus=(gpu,)))
    return {"triton": section}


def write(path, *parts):
    lockfile.write(lockfile.merge(parts), path)
    return path


def names_in(lock):
    sections = (part for kind, part in lockfile.read(lock).items() if kind != "triton")
    return sorted(found.name for part in sections for found in part.artifacts.values())


def build(capsys, *arguments):
    """The wheel, and the other lines that `build` printed. The first argument is a recording."""
    output = arguments[0].parent / "dist"
    wheel, *lines = command(capsys, "build", *arguments, "--version=1", "-o", output).splitlines()
    return Path(wheel), lines
