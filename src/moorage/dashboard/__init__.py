"""A read-only page of the whole fleet, served by the controller."""
