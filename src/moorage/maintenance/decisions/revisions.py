"""The packages with which a rollout was complete, kept in a ConfigMap for `moorage rollout undo`."""

import base64
import zlib
from collections.abc import Mapping

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, Object, owned_by
from moorage.api.v1alpha1.rollouts import ROLLOUTS, NodeRollout, PackageSpec
from moorage.disruption.host_jobs import digest, unique_name
from moorage.errors import MoorageError

_KEY = "packages.json.zlib"


class Revision(Object):
    binary_data: dict[str, str] = {}

    @property
    def packages(self) -> dict[str, PackageSpec]:
        try:
            text = zlib.decompress(base64.b64decode(self.binary_data[_KEY]))
            return msgspec.json.decode(text, type=dict[str, PackageSpec])
        except (KeyError, ValueError, zlib.error, msgspec.DecodeError) as error:
            raise MoorageError(f"the ConfigMap {self.key} cannot be read: {error}") from error


REVISIONS = Kind("v1", "ConfigMap", "configmaps", Revision, namespaced=True)


def _encode(packages: Mapping[str, PackageSpec]) -> bytes:
    return msgspec.json.encode(packages, order="sorted")


def revision_of(packages: Mapping[str, PackageSpec]) -> str:
    return digest(_encode(packages).decode())


def revision_name(stored: NodeRollout, revision: str) -> str:
    return unique_name(f"{stored.key}-revision", stored.metadata.uid, revision)


def revision_manifest(stored: NodeRollout) -> Manifest:
    """Compressed, since a rollout may be larger than a ConfigMap."""
    packages = stored.spec.packages
    return {
        "metadata": {
            "name": revision_name(stored, revision_of(packages)),
            "namespace": SYSTEM_NAMESPACE,
            "ownerReferences": [owned_by(ROLLOUTS, stored, controller=True)],
        },
        "immutable": True,
        "binaryData": {_KEY: base64.b64encode(zlib.compress(_encode(packages))).decode()},
    }
