"""Finds the components: every package of Moorage that has a `component` module."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import moorage
from moorage.api.k8s.config_data import CONFIG_MAPS
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.errors import InputError
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError
from moorage.runtime.component import Component
from moorage.runtime.manifest_builders import SETTINGS_MAP, InstallSettings
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import LeaderSettings, Section, Settings


@functools.cache
def all_components() -> Sequence[type[Component]]:
    root = Path(moorage.__file__).parent
    names = [found.name for found in pkgutil.iter_modules([str(root)]) if found.name != "runtime"]
    return [
        importlib.import_module(f"moorage.{n}.component").COMPONENT
        for n in names
        if (root / n / "component.py").exists()
    ]


def sections(settings: Settings) -> dict[str, Section]:
    """Every section, checked."""
    shapes: dict[str, type[Section]] = {"install": InstallSettings, "leader": LeaderSettings}
    shapes |= {component.name: component.section for component in all_components()}
    settings.refuse_unknown(shapes)
    return {name: settings.section(name, shape) for name, shape in shapes.items()}


def enabled_components(settings: Settings) -> list[type[Component]]:
    """Also checks every section, so that a mistake stops the start-up."""
    sections(settings)
    return [
        component
        for component in all_components()
        if settings.section(component.name, component.section).enabled
    ]


async def _as_installed(client: Client, settings: Settings) -> Settings:
    """Over the install's settings, unless they may not be read, or are another version's."""
    with contextlib.suppress(ForbiddenError, InputError):
        if stored := await client.get(CONFIG_MAPS, SETTINGS_MAP, SYSTEM_NAMESPACE):
            installed = settings.over(stored.data.get("settings.yaml", ""), SETTINGS_MAP)
            sections(installed)
            return installed
    return settings


async def snapshot(client: Client, settings: Settings) -> tuple[Runtime, list[Component]]:
    """The ledger as a controller would build it now. It needs no controller, and writes nothing."""
    if not settings.from_file:
        settings = await _as_installed(client, settings)
    sections(settings)
    runtime = Runtime(client, settings)
    components = [component(runtime) for component in all_components()]
    await runtime.load()
    return runtime, components
