"""Bursting: runs pods that do not fit the fleet on rented instances."""
