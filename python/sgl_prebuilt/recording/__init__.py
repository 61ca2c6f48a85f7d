"""Notes the Triton launches of a program, and later serves them from a pack."""
