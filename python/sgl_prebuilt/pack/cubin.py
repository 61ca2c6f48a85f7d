"""What a cubin says about itself, and whether a manifest entry agrees with it."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.manifest import HIDDEN, SCRATCH, TENSOR_MAP, Entry, Param
from sgl_prebuilt.pack.targets import Target

_EM_CUDA = 190
_STT_OBJECT, _STT_FUNC, _STT_CUDA_OBJECT = 1, 2, 13
_STO_CUDA_ENTRY = 0x10

# Attributes in .nv.info sections, as `cuobjdump -elf` names them.
_MAX_THREADS, _REQNTID, _MIN_STACK_SIZE, _KPARAM_INFO, _REGCOUNT = 0x05, 0x10, 0x12, 0x17, 0x2F
_SIZED_VALUE = 4

#: From sm_90 on, a kernel's shared section starts with this many bytes that the system owns.
_RESERVED_SHARED = 1024
_BLOCK_REGISTERS = 65_536
_BLOCK_THREADS = 1024


@dataclass(frozen=True)
class CubinKernel:
    #: (offset, size) of each parameter, in order.
    params: list[tuple[int, int]]
    #: The block sizes that it accepts. Triton allows one size; __launch_bounds__ sets a maximum.
    threads: range
    static_shared: int
    registers: int
    stack: int


@dataclass(frozen=True)
class Cubin:
    target: str
    #: The release of the ptxas that assembled it, such as "12.9".
    cuda: str
    functions: dict[str, CubinKernel]
    #: Every function and variable that it defines, apart from the compiler's own helpers.
    symbols: list[str]


def parse_cubin(data: bytes) -> Cubin:
    """Raises ValueError unless `data` is a cubin."""
    elf = Elf(data)
    if elf.machine != _EM_CUDA:
        raise ValueError("not a cubin")
    try:
        return _describe(elf)
    except (struct.error, IndexError, KeyError) as error:
        raise ValueError(f"malformed cubin ({error!r})") from error


def disagreements(entry: Entry, cubin: Cubin, target: Target, cuda: str) -> list[str]:
    """Each way in which launching `cubin` as `entry` describes it would be wrong."""
    function = cubin.functions.get(entry.symbol)
    if function is None:
        return [f"the cubin has no kernel {entry.symbol}"]
    claims = {
        "target": (target.name, cubin.target),
        "CUDA release": (cuda, cubin.cuda),
        "parameter layout": ([(p.offset, p.size) for p in entry.params], function.params),
        "static shared memory": (entry.static_shared, function.static_shared),
        "registers": (entry.registers, function.registers),
        "stack": (entry.stack, function.stack),
    }
    problems = [
        f"{what}: the manifest says {claimed}, the cubin has {actual}"
        for what, (claimed, actual) in claims.items()
        if claimed != actual
    ]
    if entry.threads not in function.threads:
        bound = "needs" if len(function.threads) == 1 else "allows at most"
        problems.append(
            f"threads: the manifest says {entry.threads}, the cubin {bound} {function.threads[-1]}"
        )
    elif entry.threads * (function.registers + -function.registers % 8) > _BLOCK_REGISTERS:
        problems.append(
            f"{entry.threads} threads of {function.registers} registers each do not fit in a "
            "block: use fewer threads, or give the kernel __launch_bounds__"
        )
    if entry.shared > target.shared_limit:
        problems.append(
            f"it needs {entry.shared} bytes of shared memory, and {target.name} has "
            f"{target.shared_limit}: use smaller tiles or fewer stages there, or exclude it"
        )
    return problems


def _describe(elf: Elf) -> Cubin:
    target, cuda = _origin(elf)
    symbols = elf.symbols()
    per_function = {
        (attribute, struct.unpack_from("<I", value)[0]): struct.unpack_from("<I", value, 4)[0]
        for attribute, value in _attributes(elf.contents(".nv.info"))
        if attribute in (_REGCOUNT, _MIN_STACK_SIZE)
    }
    reserved = _RESERVED_SHARED if int(target[3:].rstrip("af")) >= 90 else 0
    functions = {}
    for index, symbol in enumerate(symbols):
        if symbol.type == _STT_FUNC and symbol.other & _STO_CUDA_ENTRY:
            params, threads = _launch_shape(elf.contents(f".nv.info.{symbol.name}"))
            shared = elf.sections.get(f".nv.shared.{symbol.name}")
            functions[symbol.name] = CubinKernel(
                params,
                threads,
                static_shared=max(shared.size - reserved, 0) if shared else 0,
                registers=per_function[_REGCOUNT, index],
                stack=per_function.get((_MIN_STACK_SIZE, index), 0),
            )
    defined = [
        symbol.name
        for symbol in symbols
        if symbol.defined
        and symbol.type in (_STT_OBJECT, _STT_FUNC, _STT_CUDA_OBJECT)
        and not symbol.name.startswith(("$", "__cuda", "__nv", ".nv"))
    ]
    return Cubin(target, cuda, functions, defined)


def _origin(elf: Elf) -> tuple[str, str]:
    """The target and CUDA release: in the header up to ABI 7, in the tool's note after it."""
    if elf.abi_version <= 7:
        suffix = "a" if elf.flags & 0x800 else ""
        return f"sm_{elf.flags & 0xFF}{suffix}", f"{elf.version // 10}.{elf.version % 10}"
    note = elf.contents(".note.nv.tkinfo")
    capability = elf.flags >> 8 & 0xFF
    arch = re.search(rb"-arch sm_\d+([af]?)", note)
    release = re.search(rb"release (\d+\.\d+)", note)
    if not arch or not release:
        raise ValueError("the cubin does not say which tool made it")
    return f"sm_{capability}{arch[1].decode()}", release[1].decode()


def _launch_shape(info: bytes) -> tuple[list[tuple[int, int]], range]:
    params, threads = {}, range(1, _BLOCK_THREADS + 1)
    for attribute, value in _attributes(info):
        if attribute == _KPARAM_INFO:
            _, ordinal, offset, packed = struct.unpack("<IHHI", value)
            params[ordinal] = (offset, packed >> 18)
        elif attribute in (_MAX_THREADS, _REQNTID):
            x, y, z = struct.unpack("<III", value)
            threads = range(x * y * z if attribute == _REQNTID else 1, x * y * z + 1)
    return [params[ordinal] for ordinal in sorted(params)], threads


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if form == _SIZED_VALUE:
            yield attribute, info[position : position + size]
            position += size


def lay_out(declared: Sequence[tuple[str, str, int]], function: CubinKernel) -> list[Param]:
    """Offsets follow from the declaration, so that the audit compares two independent accounts."""
    params, end = [], 0
    for index, (name, type_, divisor) in enumerate(declared):
        param = Param(name, type_, divisor, end)
        offset = end + -end % param.size
        if type_ == TENSOR_MAP and index < len(function.params):
            offset = function.params[index][0]  # aligned in constant memory, which only ptxas knows
        params.append(param._replace(offset=offset))
        end = offset + param.size
    return params


def with_tritons_pointers(
    declared: Sequence[tuple[str, str, int]], function: CubinKernel, scratch: int
) -> list[tuple[str, str, int]]:
    """Triton appends pointers, whose number changes between releases. The first is to scratch."""
    appended = [("", HIDDEN, 1)] * (len(function.params) - len(declared))
    if scratch:
        appended[0] = "", SCRATCH, 1
    return [*declared, *appended]
