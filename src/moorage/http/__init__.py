"""HTTP with nothing of Kubernetes in it.

`server` has the limits that every port of Moorage shares, and `connection_pool` makes calls by the thousand.
A proxy also needs `guarded_server` for its callers, `replies` and `tunnel` to pass answers on, and `http2`.
"""
