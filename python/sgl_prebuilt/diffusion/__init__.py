"""Patches for diffusers' models, which use the fused kernels and give bit-identical results."""
