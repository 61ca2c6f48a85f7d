"""Adapters for what FlashInfer tunes and downloads. What it compiles has other adapters."""
