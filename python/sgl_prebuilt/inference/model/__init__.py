"""The decoder and its layers, written on the ops."""
