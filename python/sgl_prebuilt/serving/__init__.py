"""An HTTP front end over worker processes, each of which runs the whole model."""
