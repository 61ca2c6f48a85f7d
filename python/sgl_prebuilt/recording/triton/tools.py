"""What `list`, `verify` and `prune` do with Triton's section. None of it imports Triton."""

from sgl_prebuilt.recording.triton.checking import check
from sgl_prebuilt.recording.triton.pruning import prune
from sgl_prebuilt.recording.triton.summary import compare, select, show, summarise

__all__ = ["check", "compare", "prune", "select", "show", "summarise"]
