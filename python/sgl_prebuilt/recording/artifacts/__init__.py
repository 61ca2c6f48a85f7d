"""What the kinds of compiler share whose output a recording holds as files."""
