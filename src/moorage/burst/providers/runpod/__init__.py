"""RunPod, over its REST API, version 2."""
