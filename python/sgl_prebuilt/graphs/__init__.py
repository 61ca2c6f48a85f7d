"""CUDA graphs that break at marked functions, and the stream capture behind them."""
