"""The database. Every call here blocks, so the controller makes it in a thread."""
