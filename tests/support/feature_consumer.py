"""A process that opens parcels on request, and host memory that stands in for the GPU's."""

import ctypes
import hashlib
import mmap
import os
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch

from sgl_prebuilt.serving.channel import parent_channel, spawn
from sgl_prebuilt.serving.transport.memory import Export, SharedMemory
from sgl_prebuilt.serving.transport.parcels import Receiver, UnmapPool


class HostMemory(SharedMemory):
    _in_context = nullcontext
    _copy = staticmethod(ctypes.memmove)

    def _allocate(self, size, undo):
        export = Export(size, descriptor=os.memfd_create("features"))
        undo.callback(os.close, export.descriptor)
        os.ftruncate(export.descriptor, size)
        return self._map(export, undo), export

    def _map(self, export, undo):
        mapping = undo.enter_context(mmap.mmap(export.descriptor, export.size))
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def fingerprint(tensor):
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(data).hexdigest()


def holdings(device):
    """What a leak would raise."""
    tensors = torch.cuda.memory_allocated() if device == "cuda" else 0
    return len(os.listdir("/proc/self/fd")), tensors  # noqa: PTH208


class Consumer:
    def __init__(self):
        self.process, self._channel = spawn("support.feature_consumer")

    def ask(self, message, descriptor=None):
        self._channel.send(message, descriptor)
        return self._channel.receive()[0]

    def open(self, parcel):
        return self.ask(parcel, parcel.descriptor)

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def consumers(count, device):
    with ExitStack() as stack:
        started = [Consumer() for _ in range(count)]
        for consumer in started:
            stack.callback(consumer.stop)
        for consumer in started:
            consumer.ask(device)
        yield started


def main():
    channel = parent_channel()
    with suppress(EOFError):
        while True:
            message, descriptor = channel.receive()
            if isinstance(message, str):
                receiver = Receiver(torch.empty(1, device=message).device)
                channel.send(None)
            elif isinstance(message, UnmapPool):
                channel.send(receiver.unmap(message))
            elif message is None:
                channel.send(holdings(receiver._device.type))
            else:
                channel.send(fingerprint(receiver.unpack(message, descriptor)))


if __name__ == "__main__":
    main()
