"""Dynamic resource allocation: from a pod's ResourceClaims to devices on one host.

`reader` turns the claims into requests, and `summary` says what they come to in cards, which is all that the
kernel, quotas and slots see of them. `allocator` chooses the devices. It keeps count in a `usage`, and
`capacity` says what a request takes of a device that is shared. `extended` makes requests of plain limits,
such as `nvidia.com/gpu`. `plugins/device_fit` calls all this.
"""
