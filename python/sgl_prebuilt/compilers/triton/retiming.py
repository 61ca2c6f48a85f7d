"""Times an autotuner's configs at another size, and leaves the program's tensors as they were.

A program may count on its first launch of a key being the only one that runs the kernel many times.
"""

import math
from typing import Any

from sgl_prebuilt.compilers.triton.replaying import Call
from sgl_prebuilt.compilers.triton.tuning import Tuning

#: The tensors are copied to the host's memory, so that the GPU's use of memory stays the same.
_MAX_SAVED_BYTES = 16 * 2**30


def fastest(tuning: Tuning, call: Call) -> Any:
    """None if they cannot be timed now."""
    import torch  # which a program has, if it has tensors of several sizes

    from sgl_prebuilt.runtime.nested import tensors_in

    storages = (tensor.untyped_storage() for _, tensor in tensors_in(tuning.given))
    distinct = {storage.data_ptr(): storage for storage in storages}.values()
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if is_capturing or sum(storage.nbytes() for storage in distinct) > _MAX_SAVED_BYTES:
        return None
    saved = [torch.UntypedStorage(storage.nbytes()).copy_(storage) for storage in distinct]
    try:
        timings = [tuning.tuner._bench(*call[0], config=c, **call[1]) for c in tuning.configs]
    finally:
        for storage, content in zip(distinct, saved, strict=True):
            storage.copy_(content)
    best = min(timings)
    return tuning.configs[timings.index(best)] if best != [math.inf] * 3 else None
