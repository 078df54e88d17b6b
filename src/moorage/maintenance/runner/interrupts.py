"""Reboots and service restarts, each command once for each attempt."""

import base64
import os
import re
import signal
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from moorage.disruption.runner_variables import ATTEMPT_VARIABLE, BOOT_VARIABLE
from moorage.errors import InputError, MoorageError, quoted
from moorage.maintenance.runner.host import HostRoot, write_durably

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Payload(msgspec.Struct):
    type: Literal["node_restart", "service_restart", "restart_all_services", "no_op"]
    services: list[Annotated[str, msgspec.Meta(pattern=r"^[^-\s/][^\s/]*\Z")]] | None = None

    @property
    def commands(self) -> list[list[str]]:
        restarts = (["systemctl", "restart", service] for service in self.services or ())
        return {
            "node_restart": [["reboot"]],
            "service_restart": [["systemctl", "daemon-reload"], *restarts],
            "restart_all_services": [["service", "procps", "force-reload"]],
            "no_op": [],
        }[self.type]


def run_interrupt(host: HostRoot, encoded: str) -> None:
    try:
        payload = msgspec.json.decode(base64.b64decode(encoded, validate=True), type=Payload)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"the interrupt's payload is not base64 of the expected JSON: {error}") from error
    # Under NodeWright's own operator there is no attempt, and its key is all there is.
    key = os.environ.get(ATTEMPT_VARIABLE) or os.environ.get("SKYHOOK_RESOURCE_ID") or "interrupt"
    if not re.fullmatch(r"\w[-+.\w]*", key):
        raise InputError(f"{quoted(key)} cannot name a folder of flags")
    flags, rebooting = host.root_dir / "interrupts" / "flags" / key, payload.type == "node_restart"
    if rebooting and _has_rebooted():
        print("The host has rebooted since this was asked for.")
        return
    if not payload.commands:
        write_durably(flags / "no_op.complete")
    for index, command in enumerate(payload.commands):
        flag = flags / f"{payload.type}_{index}.complete"
        if flag.exists():
            print(f"Already run: {' '.join(command)}")
            continue
        host.refuse_if_stopping()
        # Before the command, since a reboot or a restart of the runtime leaves no time after it.
        write_durably(flag)
        code = None
        try:
            code = host.run(command, Path("interrupts") / f"{payload.type}_{index}", Path("/"), {})
        finally:
            if code != 0 and not (rebooting and code in (-signal.SIGTERM, 128 + signal.SIGTERM)):
                flag.unlink()
        if not flag.exists():
            raise MoorageError(f"{' '.join(command)} exited with {code}")


def _has_rebooted() -> bool:
    before = os.environ.get(BOOT_VARIABLE)
    return bool(before) and _BOOT_ID.exists() and _BOOT_ID.read_text().strip() != before
