"""What Triton compiles outside `@triton.jit`: its C stubs, and `triton.compile`."""
