"""What the plugin tells the user. Not through logging, since SGLang's Engine shows only errors."""

import sys
from functools import cache

import torch


@cache
def report(line: str) -> None:
    """Each line comes once, from the first rank."""
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        print(f"sgl-prebuilt: {line}", file=sys.stderr, flush=True)
