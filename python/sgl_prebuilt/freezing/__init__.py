"""`sgl-prebuilt freeze`: from a command to a checked wheel, and the files for an image."""
