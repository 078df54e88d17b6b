"""GPU functions: versions, instances, the autoscaler and the gateway."""
