"""How another job takes a waiting pod out of the scheduler's queue.

It sets an annotation, by compare-and-swap. A Binding names the pod's version too, so of the two writes only
one can land, and the pod never ends up in both hands.
"""

from moorage.api.pods import Pod

TAKEN_BY = "moorage.dev/taken-by"


def left_to_another_job(pod: Pod) -> bool:
    return TAKEN_BY in pod.metadata.annotations
