"""Says which settings do what Cortex's configuration did. Its switches are off where Moorage's are on."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from moorage.api.crd import Manifest
from moorage.errors import InputError

_SECTION = "committedResourceAPI"


class _Switches(msgspec.Struct, rename="camel"):
    handles_commitments: bool = False
    handles_dry_run: bool = False
    has_capacity: bool = False
    has_quota: bool = False


class _Ram(_Switches):
    ram_unit_gib: int = msgspec.field(name="ramUnitGiB", default=1)


class _Group(msgspec.Struct):
    ram: _Ram = msgspec.field(default_factory=_Ram)
    cores: _Switches = msgspec.field(default_factory=_Switches)
    instances: _Switches = msgspec.field(default_factory=_Switches)


class _Api(msgspec.Struct, rename="camel"):
    enable_change_commitments: bool = False
    enable_report_capacity: bool = False
    enable_report_usage: bool = False
    enable_quota: bool = False
    flavor_group_resource_config: dict[str, _Group] | None = None


class _Config(msgspec.Struct):
    api: _Api = msgspec.field(name=_SECTION)


def convert_config(source: Manifest, _: Sequence[Manifest]) -> Iterator[Manifest | str]:
    """Every ConfigMap passes through. Cortex's own also gets a note."""
    yield source
    data = source.get("data")
    text = str(data.get("conf.json")) if isinstance(data, dict) else ""
    if f'"{_SECTION}"' not in text:
        return
    try:
        api = msgspec.json.decode(text, type=_Config).api
    except msgspec.DecodeError as error:
        raise InputError(f"conf.json: {error}") from error
    groups = {"*": _Group(), **(api.flavor_group_resource_config or {})}
    liquid = {
        "changeCommitments": api.enable_change_commitments,
        "reportCapacity": api.enable_report_capacity,
        "reportUsage": api.enable_report_usage,
        "quota": api.enable_quota,
        "groups": {name: _group(group) for name, group in groups.items()},
    }
    yield f"to offer Limes what Cortex did, set commitments.liquid={json.dumps(liquid)}"


def _group(group: _Group) -> Manifest:
    settings: Manifest = msgspec.to_builtins(group)
    settings["ramUnitGiB"] = settings["ram"].pop("ramUnitGiB") or 1
    return settings
