"""The pod scheduler."""
