"""From what a caller asks for to a checked request, and that request's progress."""
