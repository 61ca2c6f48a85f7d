"""Checks what a caller asks for, and tracks each request's progress."""
