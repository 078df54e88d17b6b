"""Where work goes: functions from a ledger and a request to a placement. No I/O, and no clock."""
