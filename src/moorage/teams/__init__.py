"""Teams: which namespaces belong together."""
