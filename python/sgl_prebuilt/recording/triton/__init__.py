"""Records launches of @triton.jit functions and their autotuning, and serves them from a pack."""
