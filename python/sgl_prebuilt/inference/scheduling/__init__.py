"""Decides which requests each step runs, and which pages of the KV cache they hold."""
