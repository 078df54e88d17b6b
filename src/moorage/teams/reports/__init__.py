"""How each team stands against its quota and its share: the `figures`, and their `metrics` and `explain`."""
