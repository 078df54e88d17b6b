"""Moorage: one control plane for a GPU fleet on Kubernetes."""
