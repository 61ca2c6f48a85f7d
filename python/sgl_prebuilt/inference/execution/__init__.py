"""Puts a model on a device, and runs the scheduler's steps on it."""
