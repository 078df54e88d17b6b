"""Remembers each workload in a database, for `history` and `usage --by`. No decision reads it.

Read `decisions/records.py` first. On the leader, `controllers/tracker.py` notes what happens to pods, and
`controllers/recorder.py` turns that into sightings and hands them to a thread. `decisions/merge.py` lays each
sighting over what is stored, so writing one twice changes nothing. `store/` has the SQL and the migrations,
and is imported only where a database is opened.
"""
