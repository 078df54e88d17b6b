"""A real kubelet with containerd, in namespaces of its own and on a throwaway root."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import subprocess
import time
from pathlib import Path

import psutil

from moorage.api.k8s.nodes import NODES
from moorage.sandbox.processes import ChildProcess
from tests.support.cluster import eventually
from tests.support.images import image_archive

API_ADDRESS = "10.99.0.1"
IMAGE = "example/image:1"
PODMAN = ("podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none")
PODMAN += ("--runtime=runc",)
PODMAN_RUN = (*PODMAN, "run", "--network=none", "--pull=never", "--log-driver=k8s-file")
PODMAN_RUN += ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")
"""On every node. Like a CUDA image, it asks for all cards; it sleeps until it is stopped."""

CONTAINERD_WITH_CDI = Path("/usr/local/lib/moorage-containerd")

_CGROUPS = Path("/sys/fs/cgroup")
_STAND_INS = ("reboot", "shutdown", "poweroff", "halt", "systemctl", "sysctl")
_STAND_IN = '#!/bin/sh\necho "${0##*/}" "$@" >>/var/log/host-calls\n'
_CONTAINERD = """\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "example/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
enable_cdi = %s
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # Only the test's own network namespace can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "featureGates": {"KubeletInUserNamespace": True},
    "evictionHard": {"memory.available": "1%", "nodefs.available": "100Mi", "imagefs.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "nodeStatusUpdateFrequency": "1s",
}


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


class RealNode:
    """Its address is 10.99.N.2 and its pods' are in 10.88.N.0/24.

    `reboot`, `systemctl` and their like are stand-ins that only note the call: see `calls`.
    Busybox prefers its own applets, so enter the node with `chroot /host /bin/sh`, by that full path.
    A privileged container's own /proc/sys is the real kernel's: only the node's, under /host, is read-only.
    """

    def __init__(self, lab, name, number, labels, lent=(), cdi=None, gates=()):
        self.lab, self.name, self.number = lab, name, number
        self.address = f"10.99.{number}.2"
        self.manifest = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
        self.folder, self._lent = lab.logs / name, lent
        self._process, self._cgroups = None, []
        self._lay_out(cdi, gates)

    @property
    def root(self):
        """The node's file system as the node sees it, mounts included. It changes with each boot."""
        return Path(f"/proc/{self._init.pid}/root")

    def calls(self):
        """What the stand-ins have been asked to do, over all boots."""
        log = self.folder / "root/var/log/host-calls"
        return log.read_text().splitlines() if log.exists() else []

    async def run(self, *command):
        """The output of a command run on the node."""
        enter = ("nsenter", f"--target={self._init.pid}", "--all")
        child = await asyncio.create_subprocess_exec(*enter, *command, stdout=subprocess.PIPE)
        output, _ = await child.communicate()
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command, output)
        return output.decode()

    async def add_image(self, tag, **options):
        """Options are those of `image_archive`."""
        path = f"var/images/{secrets.token_hex(4)}.tar"
        (self.folder / "root" / path).write_bytes(image_archive([tag], **options))
        await self.import_image(f"/{path}")

    async def import_image(self, path):
        await self.run("ctr", "--namespace=k8s.io", "images", "import", path)

    async def start(self):
        hierarchies = [_CGROUPS] if (_CGROUPS / "cgroup.controllers").exists() else _CGROUPS.iterdir()
        name = f"moorage-test-{os.getpid()}-{secrets.token_hex(4)}"
        self._cgroups = [_new_cgroup(top / name) for top in hierarchies if not top.is_symlink()]
        join = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self._cgroups)
        unshare = "unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child"
        script, binaries = Path(__file__).with_name("node_init.sh"), self.lab.plane.binaries
        command = ["sh", "-ec", f'{join} exec env -i PATH="$PATH" {unshare} bash "$@"', "node", script]
        command += [self.folder, binaries, self.name, self.number, *self._lent]
        self._process = ChildProcess(self.name, command, self.lab.logs / f"{self.name}.txt").start()
        (self._init,) = await eventually(lambda: psutil.Process(self._process.pid).children())
        link = f"to-{self.number}-{secrets.token_hex(2)}"
        ip("link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self._init.pid)
        self._link = link
        ip("address", "add", f"10.99.{self.number}.1/24", "dev", link)
        ip("link", "set", link, "up")
        ip("route", "add", f"10.88.{self.number}.0/24", "via", self.address)

        async def up():
            assert self._process.running, self._process.log.read_text()
            boot, stored = self.root / "run/boot_id", await self.lab.get(self.manifest)
            booted = boot.exists() and stored["status"]["nodeInfo"]["bootID"] == boot.read_text().strip()
            return booted and (await self.lab.client.get(NODES, self.name)).ready

        await eventually(up, 90)
        return self

    def stop(self):
        """Pull the plug."""
        if self._process is not None:
            subprocess.run(["ip", "link", "delete", self._link], check=False, capture_output=True)
            with contextlib.suppress(psutil.NoSuchProcess):
                self._init.kill()
                self._init.wait(30)
            self._process.stop(0)
            self._process = None
        while self._cgroups:
            _remove_cgroup(self._cgroups.pop())

    async def reboot(self):
        """It comes back with its files, and a new boot id."""
        self.stop()
        await self.start()

    def restart_kubelet(self):
        (kubelet,) = (child for child in self._init.children() if child.name() == "kubelet")
        kubelet.send_signal(signal.SIGKILL)

    def _lay_out(self, cdi, gates):
        root, number = self.folder / "root", self.number
        for folder in ("usr", "proc", "sys", "dev", "run", "tmp", "old", "root", "opt/kubernetes", "var/log"):
            (root / folder).mkdir(parents=True)
        (root / "var/tmp").mkdir()
        (self.folder / "work").mkdir()
        for link in ("bin", "sbin", "lib", "lib64"):
            (root / link).symlink_to(f"usr/{link}")
        (root / "var/run").symlink_to("../run")
        for program in _STAND_INS:
            for place in ("bin", "sbin"):
                _write(self.folder / "usr" / place / program, _STAND_IN).chmod(0o755)
        if cdi is not None:
            (self.folder / "usr/local/sbin").mkdir(parents=True)
            for program in CONTAINERD_WITH_CDI.iterdir():
                (self.folder / "usr/local/sbin" / program.name).symlink_to(program)

        kubeconfig = json.loads(self.lab.plane.kubeconfig.read_text())
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://{API_ADDRESS}:{self.lab.plane.port}"
        addresses = {"type": "host-local", "subnet": f"10.88.{number}.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}
        gates = _KUBELET["featureGates"] | dict.fromkeys(gates, True)
        files = {
            "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
            "etc/group": "root:x:0:\n",
            "etc/hosts": f"127.0.0.1 localhost\n{self.address} {self.name}\n",
            "etc/resolv.conf": "",
            "etc/machine-id": f"{secrets.token_hex(16)}\n",
            "etc/os-release": 'ID=debian\nPRETTY_NAME="Moorage test node"\n',
            "etc/kubeconfig": json.dumps(kubeconfig),
            "etc/kubelet.json": json.dumps(_KUBELET | {"featureGates": gates}),
            "etc/containerd/config.toml": _CONTAINERD % json.dumps(bool(cdi)),
            "etc/containers/policy.json": json.dumps({"default": [{"type": "insecureAcceptAnything"}]}),
            "etc/cni/net.d/pods.conflist": json.dumps(network),
            "var/images/base.tar": image_archive(
                [IMAGE, "example/pause:1"], env=["NVIDIA_VISIBLE_DEVICES=all"]
            ),
        }
        for path, content in files.items():
            _write(root / path, content)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _new_cgroup(path):
    path.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (path / name).exists() and (path.parent / name).exists():
            (path / name).write_text((path.parent / name).read_text())
    return path


def _remove_cgroup(path):
    deadline = time.monotonic() + 30
    for folder, _, _ in os.walk(path, topdown=False):
        while Path(folder).exists():
            try:
                Path(folder).rmdir()
            except OSError:
                # Its processes are still dying.
                assert time.monotonic() < deadline, f"{folder} stays busy"
                time.sleep(0.02)
