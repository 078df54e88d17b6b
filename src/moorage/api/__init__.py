"""Typed objects and wire formats. Each struct declares only the fields that Moorage reads."""
