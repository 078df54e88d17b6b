"""What `moorage team` does, and what `moorage convert` does with queues."""
