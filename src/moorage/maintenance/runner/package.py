"""A package's config.json. Its names become paths on the host, so none may lead out of its folder."""

import base64
import hashlib
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from moorage.errors import InputError, quoted

WORK_MODES = ("apply", "upgrade", "config", "post-interrupt", "uninstall")
CHECK = "-check"

_LARGEST_FILE = 2**20
_LONGEST_FILE_NAME = 255
_Name = Annotated[str, Meta(pattern=r"^(?!\.+\Z)[a-zA-Z0-9_.-]{1,200}\Z")]


class Step(msgspec.Struct):
    name: _Name
    path: str
    arguments: list[str]
    returncodes: Annotated[list[int], Meta(min_length=1)]
    on_host: bool
    idempotence: bool
    """True means that the step copes with being repeated, and so is always run."""
    upgrade_step: bool
    env: dict[str, str] | None = None

    @property
    def flag(self) -> str:
        """The name of the file that says it has run. It is NodeWright's, so that its flags still count."""
        marker = base64.b64encode(f"{self.arguments!r}_{self.returncodes!r}".encode()).decode()
        if len(self.path) + len(marker) >= _LONGEST_FILE_NAME:
            marker = hashlib.sha256(marker.encode()).hexdigest()[:32]
        return f"{self.path}_{marker}"


class PackageConfig(msgspec.Struct):
    schema_version: Literal["v1"]
    package_name: _Name
    package_version: Annotated[str, Meta(pattern=r"^\d+\.\d+\.\d+(-[-.0-9A-Za-z]+)?(\+[-.0-9A-Za-z]+)?\Z")]
    expected_config_files: list[str]
    modes: dict[str, list[Step]]


def load_package(folder: Path) -> PackageConfig:
    file = folder / "config.json"
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise InputError("it is larger than 1 MiB")
        config = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=PackageConfig)
        _check(config, folder)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except (msgspec.MsgspecError, RecursionError, InputError) as error:
        raise InputError(f"{file}: {error}") from error
    return config


def _check(config: PackageConfig, folder: Path) -> None:
    modes = {mode: steps for mode, steps in config.modes.items() if steps}
    if not any(mode in WORK_MODES for mode in modes):
        raise InputError("it has only checks" if modes else "it has no steps")
    for name in config.expected_config_files:
        _relative(name, "expected_config_files")
    for mode, steps in modes.items():
        if mode in WORK_MODES and mode + CHECK not in modes:
            raise InputError(f"the mode {mode} has steps, but {mode}{CHECK} has none")
        for step in steps:
            script = (folder / "skyhook_dir" / _relative(step.path, f"step {step.name}")).resolve()
            if not script.is_relative_to(folder.resolve()):
                raise InputError(f"step {step.name}: {quoted(step.path)} is a link out of the package")
            if not script.is_file():
                raise InputError(f"step {step.name}: skyhook_dir has no file {quoted(step.path)}")
            if step.upgrade_step and (step.arguments or mode.removesuffix(CHECK) != "upgrade"):
                raise InputError(
                    f"step {step.name}: an upgrade_step belongs in an upgrade mode, with no arguments"
                )


def _relative(text: str, where: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in text:
        raise InputError(f"{where}: {quoted(text)} is not a path inside its folder")
    return path
