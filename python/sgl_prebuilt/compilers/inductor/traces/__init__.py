"""Dynamo's traces: which one is valid for a call, and how tracing is skipped."""
