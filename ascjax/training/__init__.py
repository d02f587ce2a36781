"""The train step, the loop around it, and the run that it belongs to."""
