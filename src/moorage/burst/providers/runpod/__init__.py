"""RunPod, through its REST API v2.

`provider` sends a `request` through `api`, inside `limits`. `watch` learns from each pod's logs what the
listing leaves out, by the marks of `exits`.
"""
