"""What `moorage convert` does for Nebula's objects, and what `moorage burst check` does."""
