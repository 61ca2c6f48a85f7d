"""Tensors that claim to be on a CUDA device, which a CPU build of torch cannot make."""

import ctypes
import functools
from collections import defaultdict
from ctypes import c_char_p, c_int, c_int32, c_uint32, c_void_p, py_object

import torch

from sgl_prebuilt import _launcher
from sgl_prebuilt.runtime import tensors

#: The stream that is current on each device.
streams = defaultdict(int)

_CAPSULE = b"dlpack_exchange_api"
_View = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)
_Stream = ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, ctypes.POINTER(c_void_p))


class _Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("unused", c_void_p * 4),
        ("view", _View),
        ("current_stream", _Stream),
    )


def on_gpu(tensor, ordinal=0, *, use_table=True):
    return tensor.as_subclass(_tensor_type(ordinal, use_table and tensors.USES_EXCHANGE_TABLE))


@functools.cache
def _tensor_type(ordinal, use_table):
    class ClaimsCuda(torch.Tensor):
        is_cuda = True
        device = torch.device("cuda", ordinal)

        def get_device(self):
            return ordinal

    torch._C._cuda_getCurrentRawStream = streams.__getitem__
    capsule = None
    if use_table:
        ClaimsCuda.table = _relabelling_table(ordinal)
        new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        capsule = new(ctypes.addressof(ClaimsCuda.table), _CAPSULE, None)
    assert _launcher.register_tensor_type(ClaimsCuda, capsule) == use_table
    return ClaimsCuda


def _relabelling_table(ordinal):
    """torch's own exchange table, but for the device and the stream."""
    get = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    real = _Table.from_address(get(torch.Tensor.__dlpack_c_exchange_api__, _CAPSULE))

    def view(tensor, out):
        status = real.view(tensor, out)
        (c_int32 * 2).from_address(out + 8)[:] = 2, ordinal
        return status

    def current_stream(_type, device, out):
        out[0] = streams[device]
        return 0

    return _Table(real.version, view=_View(view), current_stream=_Stream(current_stream))
