"""Hooks that add prebuilt kernels to a wheel. Build backends find them by their entry points."""
