"""Adapters for the libraries that compile with NVRTC."""
