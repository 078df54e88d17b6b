"""Talking to the API server: client, informer, work queue, reconciler, lease and events."""
