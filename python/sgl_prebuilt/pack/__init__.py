"""Packs: cubins and their manifest, all that build time and run time share.

Nothing here imports torch, Triton or any other third-party package.
"""
