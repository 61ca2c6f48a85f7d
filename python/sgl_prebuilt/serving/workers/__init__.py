"""The worker processes, and the front end's side of them."""
