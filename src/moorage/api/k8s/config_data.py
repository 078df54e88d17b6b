"""Secrets and ConfigMaps."""

from moorage.api.meta import Kind, Object


class Secret(Object):
    type: str = "Opaque"
    data: dict[str, bytes] = {}


class ConfigMap(Object):
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


SECRETS = Kind("v1", "Secret", "secrets", Secret, namespaced=True)
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps", ConfigMap, namespaced=True)
