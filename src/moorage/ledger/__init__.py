"""Who holds what, on which host, and when. The ledger does no I/O and reads no clock."""
