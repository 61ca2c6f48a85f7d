"""An HTTP front end over worker processes, each of which has an Engine."""
