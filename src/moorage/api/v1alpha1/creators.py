"""The annotation that says who made an object. The webhook writes it, and a policy keeps it true.

Each kind has a key of its own, because controllers copy annotations from an owner to what it owns: a copy
means nothing on an object of another kind. The value is the user of the request. If the object had a
controlling owner then, its UID follows, so that a later edit of `ownerReferences` cannot name another.
"""

from typing import NamedTuple

from moorage.api.meta import GROUP

PREFIX = f"user.{GROUP}/"
POLICY = "moorage-users"
"""The name of the ValidatingAdmissionPolicy, and of its binding."""
FOR_OWNER = " for owner "
BUILT_IN_OWNERS = {
    "apps": ("deployments", "replicasets", "statefulsets", "daemonsets"),
    "batch": ("jobs", "cronjobs"),
}


class Creator(NamedTuple):
    user: str
    owner_uid: str = ""

    def __str__(self) -> str:
        return f"{self.user}{FOR_OWNER}{self.owner_uid}" if self.owner_uid else self.user


def creator_key(kind: str) -> str:
    return f"{PREFIX}{kind.lower()}"


def read_creator(kind: str, annotations: dict[str, str]) -> Creator:
    """Its user is empty if the object has no such annotation."""
    user, _, owner_uid = annotations.get(creator_key(kind), "").partition(FOR_OWNER)
    return Creator(user, owner_uid)
