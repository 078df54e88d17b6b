"""What `moorage history` and `moorage usage --by` do."""
