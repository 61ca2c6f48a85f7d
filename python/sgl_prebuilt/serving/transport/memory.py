"""GPU memory that another process can map: by IPC handle, file descriptor or fabric handle."""

import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.errors import DriverError

_HANDLE_BYTES = 64


class Export(NamedTuple):
    size: int
    handle: bytes = b""
    #: Sent separately from the message, and has a different number in the receiving process.
    descriptor: int | None = None


class SharedMemory(ABC):
    """New memory of `size` bytes; or, given an Export, a mapping of another process's."""

    export: Export

    def __init__(self, device: torch.device, source: int | Export) -> None:
        self._device = device
        with self._in_context(), ExitStack() as undo:
            if isinstance(source, Export):
                self._address = self._map(source, undo)
            else:
                self._address, self.export = self._allocate(source, undo)
            self._undo = undo.pop_all()

    def write(self, offset: int, tensor: Tensor) -> None:
        self._copy(self._address + offset, tensor.data_ptr(), tensor.nbytes)

    def read(self, offset: int, tensor: Tensor) -> None:
        self._copy(tensor.data_ptr(), self._address + offset, tensor.nbytes)

    def close(self) -> None:
        with self._in_context():
            self._undo.close()

    @abstractmethod
    def _allocate(self, size: int, undo: ExitStack) -> tuple[int, Export]: ...

    @abstractmethod
    def _map(self, export: Export, undo: ExitStack) -> int: ...

    def _copy(self, target: int, source: int, size: int) -> None:
        # Synchronous, since the other process is told by a message and not by a CUDA event.
        stream = torch.cuda.current_stream(self._device)
        with self._in_context():
            _call("cuMemcpyAsync", target, source, size, stream.cuda_stream)
        stream.synchronize()

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", _primary_context(self._device.index))
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


class IpcMemory(SharedMemory):
    # Not from torch's allocator, whose expandable segments have no IPC handle.
    def _allocate(self, size: int, undo: ExitStack) -> tuple[int, Export]:
        address = _call("cuMemAlloc", size)
        undo.callback(_call, "cuMemFree", address)
        return int(address), Export(size, _bytes_of(_call("cuIpcGetMemHandle", address)))

    def _map(self, export: Export, undo: ExitStack) -> int:
        handle = _cuda().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), export.handle, _HANDLE_BYTES)
        flags = _cuda().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = _call("cuIpcOpenMemHandle", handle, flags)
        undo.callback(_call, "cuIpcCloseMemHandle", address)
        return int(address)


class VmmMemory(SharedMemory):
    _HANDLE_TYPE = "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"

    def _allocate(self, size: int, undo: ExitStack) -> tuple[int, Export]:
        cuda = _cuda()
        properties = cuda.CUmemAllocationProp()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._handle_type()
        self._locate(properties.location)
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size += -size % _call("cuMemGetAllocationGranularity", properties, least)
        allocation = _call("cuMemCreate", size, properties, 0)
        address = self._map_allocation(allocation, size, undo)
        shareable = _call("cuMemExportToShareableHandle", allocation, self._handle_type(), 0)
        return address, self._export(size, shareable, undo)

    def _export(self, size: int, shareable: Any, undo: ExitStack) -> Export:
        undo.callback(os.close, int(shareable))
        return Export(size, descriptor=int(shareable))

    def _map(self, export: Export, undo: ExitStack) -> int:
        shareable = export.handle or export.descriptor
        allocation = _call("cuMemImportFromShareableHandle", shareable, self._handle_type())
        return self._map_allocation(allocation, export.size, undo)

    def _map_allocation(self, allocation: Any, size: int, undo: ExitStack) -> int:
        undo.callback(_call, "cuMemRelease", allocation)
        address = _call("cuMemAddressReserve", size, 0, 0, 0)
        undo.callback(_call, "cuMemAddressFree", address, size)
        _call("cuMemMap", address, size, 0, allocation, 0)
        undo.callback(_call, "cuMemUnmap", address, size)
        access = _cuda().CUmemAccessDesc()
        access.flags = _cuda().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        _call("cuMemSetAccess", address, size, [access], 1)
        return int(address)

    def _locate(self, location: Any) -> None:
        location.type = _cuda().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device.index

    def _handle_type(self) -> Any:
        return getattr(_cuda().CUmemAllocationHandleType, self._HANDLE_TYPE)


class FabricMemory(VmmMemory):
    """Shares memory across nodes, through an IMEX channel.

    `serve` runs on one node and never chooses this; see choice.py. It was written from NVIDIA's
    documentation, and has never run.
    """

    _HANDLE_TYPE = "CU_MEM_HANDLE_TYPE_FABRIC"

    def _export(self, size: int, shareable: Any, undo: ExitStack) -> Export:
        return Export(size, _bytes_of(shareable))


def memory_for(transport: str, fabric: bool = False) -> type[SharedMemory] | None:
    kinds = {"cuda_ipc": IpcMemory, "cuda_vmm": FabricMemory if fabric else VmmMemory, "cpu": None}
    return kinds[transport]


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_cuda(), name)(*arguments)
    if status != _cuda().CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(ordinal: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))


def _bytes_of(handle: Any) -> bytes:
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
