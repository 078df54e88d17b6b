"""AWS EC2: one virtual machine per pod, which runs the container with Docker.

`provider` follows machines, `launch` makes one, and `market` prices them. A machine boots with `user_data`,
and tells of its container's start, output and end on its serial `console`.
"""
