"""The names by which claims and instances are known. An instance's name is all the proof that it is ours."""

import hashlib
import re
from dataclasses import dataclass


def digest(*parts: str, length: int) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:length]


def virtual_node_name(pool: str) -> str:
    return f"moorage-{pool}"


@dataclass(frozen=True)
class Installation:
    id: str

    @property
    def prefix(self) -> str:
        return f"moorage-{self.id}-"

    def claim_name(self, pod_uid: str) -> str:
        return digest(self.id, pod_uid, length=20)

    def instance_name(self, pod_uid: str, attempt: int) -> str:
        return f"{self.prefix}{self.claim_name(pod_uid)}-{attempt}"

    def claim_of(self, instance_name: str) -> str | None:
        """The claim that the name speaks of, or None if this installation would never give such a name."""
        match = re.fullmatch(rf"{self.prefix}([0-9a-f]{{20}})-[1-9][0-9]{{0,8}}", instance_name)
        return match[1] if match else None
