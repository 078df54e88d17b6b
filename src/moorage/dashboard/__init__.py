"""A read-only page of the whole fleet or of one team, served by the controller.

`routes` serves the files in `static`, and the `view` that they poll: read that first. `sign_in` decides
whose view a token opens, which is its `scope`. Each panel is built by one module: `nodes`, `racks`,
`waiting`, `teams`, `samples` for the charts, and `boards` for the rows that the components supply.
"""
