"""Notes what a program compiles, and later serves the same from a pack."""
