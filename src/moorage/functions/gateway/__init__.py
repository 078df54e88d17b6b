"""`moorage gateway`: calls, queues and the management routes."""
