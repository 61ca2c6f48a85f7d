"""Small helpers that several packages use. They need only the standard library."""
