"""Adapters for CuTe DSL. They wrap it as it runs, and store none of its own files."""
