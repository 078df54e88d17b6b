"""One controller each for `claims`, `pods`, `pools`, `sandboxes`, `orphans` and `homecoming`.

`renting` makes one attempt at an instance, after `handoff` has taken the pod from the fleet's queue.
"""
