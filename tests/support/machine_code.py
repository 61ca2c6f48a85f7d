"""Disassembles the installed wheel's code for Hopper."""

import pytest

from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.reader import installed_pack
from support import commands


def hopper_code(kernel, variant):
    pack = installed_pack()
    if "sm_90a" not in pack.manifest.targets:
        pytest.skip("this wheel has no code for Hopper")
    entry = pack.unit(kernel, "sm_90a").variants[variant]
    tools = triton_toolchain(load_matrix().triton).path / "triton/backends/nvidia/bin"
    command = tools / "cuobjdump", "-sass", "-fun", entry.symbol, pack.root / entry.cubin
    return commands.run(*command, env={"PATH": str(tools)}).stdout
