"""AWS EC2: one virtual machine per pod, which runs the container with Docker."""
