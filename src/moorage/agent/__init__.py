"""The node agent: inventory, health, the kubelet's device plugin, and usage metrics."""
