"""How much memory a device has, and a plain error for what does not fit in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from sgl_prebuilt.errors import Error

#: The KV cache's default share: of the GPU memory that the weights leave free, or of all RAM.
_CACHE_SHARE = {"cuda": 0.8, "cpu": 0.25}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class DoesNotFitError(Error, torch.OutOfMemoryError):
    """Can be caught as this package's Error, or as torch's OutOfMemoryError."""


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1])
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # the file holds "max" if there is no limit
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def cache_budget(device: torch.device, engine_count: int, weight_bytes: int) -> int:
    """The bytes that the KV cache may take by default."""
    share = total_memory(device) // engine_count
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return int((min(free, share) - torch.cuda.memory_allocated(device)) * _CACHE_SHARE["cuda"])
    # Pages of the cache that are never written take no real memory.
    return min(int(share * _CACHE_SHARE["cpu"]), share - weight_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch and safetensors raise generic errors, so the message has to be read."""
    words = r"(can't|cannot) allocate memory|out of memory|bad_alloc|size calculation overflowed"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(
        re.search(words, str(error), re.IGNORECASE)
    )


@contextmanager
def allocating(
    what: str, advice: str, device: torch.device, size: int = 0, room: int | None = None
) -> Iterator[None]:
    """Turns an out-of-memory error in the block into one that names `what`, with `advice`.

    If `size` exceeds `room`, it raises before the block runs: Linux would grant the allocation,
    and then kill the process when the memory is used.
    """

    def refusal(detail: str) -> DoesNotFitError:
        needs = f" ({size / 2**30:.2f} GiB)" if size else ""
        memory = "RAM" if device.type == "cpu" else f"memory on {device}"
        return DoesNotFitError(f"not enough {memory} for {what}{needs}{detail}; {advice}")

    if room is not None and size > room:
        raise refusal(f": there is room for at most {max(room, 0) / 2**30:.2f} GiB")
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        if isinstance(error, Error) or not is_out_of_memory(error):
            raise
        raise refusal("") from error
