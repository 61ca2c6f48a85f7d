"""Plans for the kernels that only Hopper has. Each returns None for a call that does not fit it."""
