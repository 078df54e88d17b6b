"""Where a container's variables and files come from: Secrets, ConfigMaps and the pod's own fields."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moorage.api.k8s.config_data import ConfigMap, Secret
from moorage.burst.pod_spec import FullPod

SUBSCRIPT = re.compile(r"metadata\.(labels|annotations)\['(.+)'\]")


class Sources(NamedTuple):
    """The objects that a pod names, less those that do not exist."""

    secrets: Mapping[str, Secret]
    config_maps: Mapping[str, ConfigMap]


def pod_field(pod: FullPod, path: str, node_name: str = "") -> str | None:
    """None for a label or annotation that the pod lacks, and for a field that is not known yet."""
    meta = pod.metadata
    if match := SUBSCRIPT.fullmatch(path):
        return (meta.labels if match[1] == "labels" else meta.annotations).get(match[2])
    fields = {
        "metadata.name": meta.name,
        "metadata.namespace": meta.namespace,
        "metadata.uid": meta.uid,
        "spec.nodeName": node_name,
        "spec.serviceAccountName": pod.spec.service_account_name,
    }
    return fields.get(path)
