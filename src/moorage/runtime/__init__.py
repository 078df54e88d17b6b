"""What the jobs share in one process: the caches, the ledger that they feed, and the shape of a job."""
