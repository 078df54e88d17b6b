"""How each team stands against its quota and its share, for `metrics` and `explain`."""
