"""Pure functions: what a pod's record is, how records merge and add up, and what an export holds."""
