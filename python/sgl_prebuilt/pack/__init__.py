"""A pack is cubins and their manifest. It is the only thing that build time and run time share.

Nothing here imports torch, Triton or any other third-party package.
"""
