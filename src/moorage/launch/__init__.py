"""`moorage run`: an image and a command as an ordinary Job. It needs only `edit` in the Job's namespace.

`amounts` reads times and sizes as people write them, and `manifests` makes the Job. `follow` creates it and
watches it to its end, with `progress` to say what its pods' states mean. `logs` prints a pod's output, and
`attach` joins the terminal to it. Read `manifests.py` first.
"""
