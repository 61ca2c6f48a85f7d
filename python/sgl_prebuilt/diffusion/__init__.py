"""Patches for diffusers' models, which put them on the fused kernels and keep every bit."""
