"""Answers the questions of users who have rights in one namespace.

The command line creates a Query there (`kube/queries.py`). `controller.py` passes it to the component whose
`topics` has its topic, and stores the answer in its status. Nothing is written while nobody asks.
"""
