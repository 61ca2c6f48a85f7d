"""What `sgl-prebuilt bench` measures, and the model shapes that it knows."""
