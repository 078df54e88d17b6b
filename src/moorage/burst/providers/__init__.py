"""The clouds. Each is loaded through the entry point group `moorage.providers`, when a pool names it."""
