"""Packages on a real kubelet. On its throwaway root, `reboot` and `systemctl` only note the call."""

import json
from pathlib import Path

import pytest

from tests.support.builders import pod, slow_to_leave
from tests.support.packages import agent_image, config_json, folder_image, step
from tests.support.rollouts import REBOOT, SETTINGS, Yard, package, rollout

EXAMPLES = Path(__file__).parents[3] / "examples" / "packages"
NOTE = """#!/bin/sh
echo "$* $(cat configmaps/*.conf | xargs)" | tee -a /var/log/demo
"""
CHECK = """#!/bin/sh
grep -q '"pool": "real"' node-metadata/labels.json && ! grep bad configmaps/own.conf
"""


def demo(version):
    modes = {mode: [step("note.sh", mode)] for mode in ("apply", "config", "post-interrupt", "uninstall")}
    modes["upgrade"] = [step("note.sh", upgrade_step=True)]
    modes |= {f"{mode}-check": [step("check.sh")] for mode in modes}
    files = {"config.json": config_json(modes, version, ["own.conf"]), "configmaps/default.conf": "default\n"}
    files |= {"skyhook_dir/note.sh": NOTE, "skyhook_dir/check.sh": CHECK, "root_dir/etc/demo": version}
    return {f"skyhook-package/{path}": text for path, text in files.items()}


@pytest.mark.timeout(600)
@pytest.mark.lengthy
async def test_install_reboot_config_change_failing_check_upgrade_and_uninstall(lab):
    lab.start_controller_manager("job-controller", "garbage-collector-controller")
    (node,) = await lab.add_nodes("real", labels={"pool": "real"})
    await node.add_image("example/agent:1", files=agent_image())
    await node.add_image("example/sysctl:1.0.0", files=folder_image(EXAMPLES / "sysctl"))
    for version in ("1.0.0", "2.0.0"):
        await node.add_image(f"example/package:{version}", files=demo(version))
    await lab.start_controller(*SETTINGS, "maintenance.agentImage=example/agent:1")
    yard, root = Yard(lab), node.folder / "root"
    swappiness = f"vm.swappiness = {Path('/proc/sys/vm/swappiness').read_text()}"
    removable = {"uninstall": {"enabled": True}}
    packages = {
        "demo": package(configMap={"own.conf": "one\n"}, interrupt=REBOOT, **removable),
        "sysctl": package(
            image="example/sysctl",
            configMap={"sysctl.conf": swappiness},
            interrupt={"type": "noop"},
            **removable,
        ),
    }

    await lab.create(slow_to_leave(pod("tenant", on="real")))
    await lab.running("tenant")
    await lab.create(rollout("real", packages))
    await yard.until(lambda: lab.list("batch/v1", "Job"))
    assert await lab.has_ended("tenant")
    await yard.until(node.calls)
    await node.reboot()
    await yard.status("real", "complete")
    assert (node.calls(), (root / "etc/sysctl.d/90-moorage.conf").read_text()) == (["reboot"], swappiness)
    assert not (await lab.get(node.manifest))["spec"].get("unschedulable")

    await yard.edit("real", demo={"configMap": {"own.conf": "bad\n"}, "interrupt": None})
    await yard.status("real", "erroring", saying="demo failed at config")
    logs = (await lab.moorage("rollout", "logs", "real", "demo"))[1]
    assert "real demo config-check: error: step check exited with 1" in logs

    restart = {"own.conf": {"type": "service", "services": ["demo"]}}
    await yard.edit("real", demo={"configMap": {"own.conf": "two\n"}, "configInterrupts": restart})
    await yard.status("real", "complete")
    assert node.calls()[1:] == ["systemctl daemon-reload", "systemctl restart demo"]

    await yard.edit("real", demo={"version": "2.0.0"}, sysctl={"interrupt": None})
    await yard.status("real", "complete")
    assert (root / "etc/demo").read_text() == "2.0.0"

    await lab.delete(rollout("real", {}))
    await yard.gone(rollout("real", {}))
    assert (root / "var/log/demo").read_text().splitlines() == [
        "apply default one",
        "config default one",
        "post-interrupt default one",
        "config default bad",
        "config default two",
        "1.0.0 2.0.0 default two",
        "config default two",
        "uninstall default two",
    ]
    assert (
        json.loads((root / "var/lib/skyhook/real/history/demo.json").read_text())["current-version"]
        == "uninstalled"
    )
    assert not (root / "etc/sysctl.d/90-moorage.conf").exists()
