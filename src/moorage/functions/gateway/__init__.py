"""The gateway: a process of its own, which takes calls and serves the management routes.

Follow a call through `process` (the port), `calls` (its limits), `relay` (to the queue's owner and to an
instance) and `carriers` (the exchange itself). `owners` and `queue` keep each version's queue. `polling`,
`openai_routes` and `grpc_calls` are other ways in. `engines`, `token_usage` and `call_log` watch and count.
`management`, `task_routes` and `registry_routes` act on objects, with the request bodies of `wire`
and the replies of `views`.
"""
