"""Pods that must start together.

`groups` is the model: a tree of groups with minimums and topology levels. `member_tree` sorts a gang's pods
into it, and a `gang` then says which of them are needed at once: a pod set. The `tracker` keeps one entry in
the queue for each.

`assignment` finds a host for every pod of a set, or for none. It chooses a model and a domain (`scopes`,
`layout`, by the arrays of `room`), places the members in turn (`greedy`), backtracks if that fails
(`search`), and puts the `ranks` in order.

`replacements` keeps room for members that are yet to be made.
"""
