"""What `moorage fault` does."""
