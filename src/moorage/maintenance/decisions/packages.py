"""A rollout's packages: what identifies a run, which interrupt is due, and what the schema cannot check."""

import graphlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import msgspec

from moorage.api import durations, quantity
from moorage.api.v1alpha1.rollouts import CONFIG_KEY, PACKAGE_NAME, Interrupt, InterruptType, PackageSpec
from moorage.disruption.host_jobs import digest
from moorage.errors import InputError, quoted

OWN_INTERRUPT = "*"
"""Among the config keys that an entry owes an interrupt for, this stands for the package's own."""

_LARGEST_CONFIG = 1_000_000
_RANKS = list(InterruptType)


def config_hash(data: Mapping[str, str]) -> str:
    return digest(*(part for item in sorted(data.items()) for part in item))


@dataclass(frozen=True)
class Package:
    name: str
    spec: PackageSpec
    key: str
    repository: str
    config_hash: str
    key_hashes: dict[str, str]
    fingerprint: str
    """Of all that a run is made from but its config. A run with another fingerprint is stale."""

    @classmethod
    def of(cls, name: str, spec: PackageSpec) -> "Package":
        made_from = (spec.image, spec.container_sha, spec.agent_image_override, spec.env, spec.resources)
        return cls(
            name,
            spec,
            f"{name}|{spec.version}",
            _split_tag(spec.image)[0],
            config_hash(spec.config_map),
            {key: digest(text, length=12) for key, text in spec.config_map.items()},
            digest(msgspec.json.encode((*made_from, spec.stage_timeout), order="sorted").decode(), length=8),
        )

    @property
    def image(self) -> str:
        sha = self.spec.container_sha
        return f"{self.repository}@{sha}" if sha else f"{self.repository}:{self.spec.version}"

    @property
    def timeout_seconds(self) -> float:
        """For one attempt at a stage; 0 for none."""
        return durations.seconds(self.spec.stage_timeout or "1h")

    def changed_keys(self, before: Mapping[str, str]) -> set[str]:
        return {key for key, _ in before.items() ^ self.key_hashes.items()}

    def interrupt_for(self, owed: Iterable[str]) -> Interrupt | None:
        due = []
        for key in owed:
            if key == OWN_INTERRUPT:
                due += [self.spec.interrupt] if self.spec.interrupt else []
            else:
                due += [
                    wanted for glob, wanted in self.spec.config_interrupts.items() if fnmatchcase(key, glob)
                ]
        return merged(due) if due else None


def merged(interrupts: Iterable[Interrupt]) -> Interrupt:
    listed = list(interrupts)
    top = max((interrupt.type for interrupt in listed), key=_RANKS.index)
    services = {name for interrupt in listed for name in interrupt.services if top is InterruptType.SERVICE}
    return Interrupt(top, tuple(sorted(services)))


def version_order(version: str) -> tuple[object, ...]:
    """Semantic versioning's precedence. `1` and `v1.0` are 1.0.0."""
    core, _, early = version.removeprefix("v").partition("+")[0].partition("-")
    numbers = [int(part) if part.isdecimal() else 0 for part in (*core.split("."), "0", "0")[:3]]
    labels = [(0, int(part), "") if part.isdecimal() else (1, 0, part) for part in early.split(".") if part]
    return (numbers, not labels, labels)


def check_packages(specs: Mapping[str, PackageSpec]) -> None:
    for name, spec in specs.items():
        try:
            _check(name, spec, specs)
        except InputError as error:
            raise InputError(f"spec.packages[{quoted(name)}].{error}") from error
    try:
        graphlib.TopologicalSorter({name: spec.depends_on for name, spec in specs.items()}).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"spec.packages: dependsOn has the cycle {' -> '.join(error.args[1])}") from error


def _check(name: str, spec: PackageSpec, specs: Mapping[str, PackageSpec]) -> None:
    if not re.fullmatch(PACKAGE_NAME, name):
        raise InputError(
            "name must be 2 to 43 lower-case letters, digits and dashes, with a letter at each end"
        )
    if spec.name not in ("", name):
        raise InputError("name must equal the package's key, or be left out")
    if "@" in spec.image:
        raise InputError("image has a digest. Put that in containerSHA.")
    if (tag := _split_tag(spec.image)[1]) not in ("", spec.version):
        raise InputError(f"image has the tag {quoted(tag)}, which is not the version. Leave the tag out.")
    if "+" in spec.version and not spec.container_sha:
        raise InputError("version has a +, which an image tag cannot. Give containerSHA.")
    for key in spec.config_map:
        if not re.fullmatch(CONFIG_KEY, key):
            raise InputError(
                f"configMap has the key {quoted(key)}. Use a file name of letters, digits and -._"
            )
    if sum(len(key) + len(text.encode()) for key, text in spec.config_map.items()) > _LARGEST_CONFIG:
        raise InputError(f"configMap is larger than {_LARGEST_CONFIG} bytes")
    for glob in spec.config_interrupts:
        if not any(fnmatchcase(key, glob) for key in spec.config_map):
            raise InputError(f"configInterrupts has {quoted(glob)}, which matches no key of configMap")
    for other, version in spec.depends_on.items():
        if other not in specs or specs[other].version != version:
            raise InputError(f"dependsOn names {quoted(other)} {version}, which is not among the packages")
    if spec.uninstall.apply and not spec.uninstall.enabled:
        raise InputError("uninstall.apply needs uninstall.enabled")
    if sizes := spec.resources:
        for pair in ((sizes.cpu_request, sizes.cpu_limit), (sizes.memory_request, sizes.memory_limit)):
            request, limit = (quantity.parse(str(size)) for size in pair)
            if not 0 < request <= limit:
                raise InputError("resources must be above 0, with no limit below its request")


def _split_tag(image: str) -> tuple[str, str]:
    """A colon before the last slash belongs to a registry's port."""
    repository, colon, tag = image.rpartition(":")
    return (repository, tag) if colon and "/" not in tag else (image, "")
