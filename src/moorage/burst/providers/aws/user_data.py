"""The script that a machine boots with: make the volumes, run the container, tell the console how it ended,
and power off.
"""

import gzip
import json
import posixpath
import re
import shlex
from collections.abc import Iterator

from moorage.burst.providers.aws.console import EXIT, LOG, MOUNT_FAILED, PULL_FAILED, START
from moorage.burst.providers.start_script import START_ERROR, write_file
from moorage.burst.workload import Mount, Workload

LARGEST = 16 * 1024
_ON_DISK, _IN_MEMORY = "/var/lib/moorage/volumes", "/dev/shm/moorage"
_PINNED = "/var/lib/moorage/sub-paths"
_ECR = re.compile(r"[0-9]{12}\.dkr\.ecr(-fips)?\.[-a-z0-9]+\.amazonaws\.com(\.cn)?")

# A machine that is taken away stops Docker, and a job may answer that SIGTERM with exit code 0, unfinished.
# So no exit is marked once a shutdown has begun. An older systemd says "starting" for as long as this script
# runs, so its jobs are read too.
# The pause before the shutdown lets EC2 copy the console before the machine is gone.
_FUNCTIONS = f"""\
to_console() {{ tee -a /dev/console > /dev/null; }}
say() {{ printf '\\n%s\\n' "$*" | to_console; }}
is_shutting_down() {{
  [[ "$(systemctl is-system-running)" = stopping || "$(systemctl list-jobs)" = *shutdown.target* ]]
}}
finish() {{
  is_shutting_down || say {EXIT} "$1"
  sleep 15; shutdown -h now; exit
}}
relay() {{
  local number=$1 line
  while IFS= read -r line || [ -n "$line" ]; do
    printf '{LOG} %d %s\\n' $((++number)) "$line"
  done | to_console
}}
need() {{ command -v "$1" >/dev/null || dnf install -y "$2"; }}
"""
# `pin ROOT PATH PINNED` treats a subPath as a kubelet does. Docker would follow a link out of the volume,
# at each start. So the path is opened, what was opened is checked, and just that is mounted at PINNED.
_PIN = """\
inside() { [[ "$(realpath -m "$2")/" = "$(realpath "$1")/"* ]]; }
pin() {
  local opened=/proc/$BASHPID/fd/3
  inside "$1" "$2"
  [ -f "$2" ] || mkdir -p "$2"
  exec 3< "$2"
  inside "$1" $opened
  mkdir -p "${3%/*}"
  if [ -d $opened ]; then mkdir -p "$3"; else : > "$3"; fi
  mount --no-canonicalize --bind $opened "$3"
}
"""
# A serial console is slow. If it has fallen behind when the job ends, it skips to the last lines.
_UNTIL_EXIT = """\
docker logs --follow workload 2>&1 | relay 0 &
relaying=$!
code=$(docker wait workload)
for _ in {1..50}; do kill -0 $relaying 2>/dev/null && sleep 0.2; done
if kill $relaying 2>/dev/null; then docker logs --tail=200 workload 2>&1 | relay 1000000000; fi
finish "$code"
"""
_FOR_EVER = """\
since=0
while :; do docker logs --follow --since=$since workload 2>&1; since=$(date +%s.%N); sleep 2; done | relay 0 &
"""


def user_data(workload: Workload) -> bytes:
    """cloud-init unpacks it, and EC2's limit is on the packed size."""
    return gzip.compress(boot_script(workload).encode(), mtime=0)


def boot_script(workload: Workload) -> str:
    return f"""#!/bin/bash
{_FUNCTIONS}\
fetch() {{ {_pull(workload)}; }}
systemctl mask ecs
systemctl start docker
(
set -e
umask 022
{"".join(_volumes(workload))}\
)
[ $? = 0 ] || finish {MOUNT_FAILED}
fetch || {{ sleep 10; fetch; }} || finish {PULL_FAILED}
{shlex.join(_run(workload))} || finish {START_ERROR}
say {START}
{_UNTIL_EXIT if workload.finite else _FOR_EVER}"""


def _pull(workload: Workload) -> str:
    pull, registry = f"docker pull {shlex.quote(workload.image)}", workload.image.partition("/")[0]
    if login := workload.login:
        words = ["docker", "login", f"--username={login.username}", "--password-stdin", login.server]
        return f"printf %s {shlex.quote(login.password)} | {shlex.join(words)} && {pull}"
    if _ECR.fullmatch(registry):
        config = shlex.quote(json.dumps({"credHelpers": {registry: "ecr-login"}}))
        return (
            "need docker-credential-ecr-login amazon-ecr-credential-helper && mkdir -p /run/moorage && "
            f"echo {config} > /run/moorage/config.json && DOCKER_CONFIG=/run/moorage {pull}"
        )
    return pull


def _run(workload: Workload) -> list[str]:
    run = ["docker", "run", "--detach", "--name=workload", "--gpus=all"]
    if all(mount.path != "/dev/shm" for mount in workload.mounts):
        run.append("--shm-size=8g")
    run += [] if workload.finite else ["--restart=always"]
    run += [f"--env={name}={value}" for name, value in workload.env.items()]
    run += [f"--publish={port.number}:{port.number}" for port in workload.published]
    for number, mount in enumerate(workload.mounts):
        source = f"{_PINNED}/{number}" if _needs_pin(mount) else _source(mount)
        run.append(f"--volume={source}:{mount.path}:{'ro' if mount.read_only else 'rw'}")
    run += [f"--workdir={workload.working_dir}"] if workload.working_dir else []
    run += [f"--entrypoint={workload.command[0]}"] if workload.command else []
    return [*run, workload.image, *workload.command[1:], *workload.args]


def _root(mount: Mount) -> str:
    return f"{_IN_MEMORY if mount.in_memory else _ON_DISK}/{mount.volume}"


def _source(mount: Mount) -> str:
    return posixpath.normpath(f"{_root(mount)}/{mount.sub_path}")


def _needs_pin(mount: Mount) -> bool:
    """Whether it is a subPath of a volume in which a pod can make links."""
    return bool(mount.sub_path and (mount.claim or mount.is_empty_dir))


def _volumes(workload: Workload) -> Iterator[str]:
    if any(_needs_pin(mount) for mount in workload.mounts):
        yield _PIN
    mounted = set()
    for number, mount in enumerate(workload.mounts):
        root, source = shlex.quote(_root(mount)), shlex.quote(_source(mount))
        yield f"mkdir -p {root}\n"
        if mount.claim and mount.volume not in mounted:
            mounted.add(mount.volume)
            yield _mount_storage(mount)
        for file in mount.files:
            yield write_file(file, f"{_root(mount)}/{file.path}")
        if _needs_pin(mount):
            yield f"pin {root} {source} {_PINNED}/{number}\n"
        if mount.is_empty_dir:
            yield f"mkdir -p {source}\nchmod 777 {root} {source}\n"
        elif not (mount.files or mount.claim):
            yield f"mkdir -p {source}\n"
        # Docker cannot make a mount point inside a volume that is read-only.
        for inner in workload.mounts:
            if not mount.claim and inner.path.startswith(f"{mount.path}/"):
                point = _source(mount) + inner.path.removeprefix(mount.path)
                is_file = any(file.path == inner.sub_path for file in inner.files)
                yield f"mkdir -p {shlex.quote(posixpath.dirname(point) if is_file else point)}\n"
                yield f"touch {shlex.quote(point)}\n"


def _mount_storage(mount: Mount) -> str:
    """Both kinds of storage are reached by the machine's role."""
    if mount.storage is None:
        return ""
    source, folder = mount.storage.source, mount.storage.path.strip("/")
    if not source.startswith("s3://"):
        words = ["mount", "-t", "efs", "-o", "tls,iam", f"{source}:/{folder}", _root(mount)]
        return f"need mount.efs amazon-efs-utils\n{shlex.join(words)}\n"
    words = ["mount-s3", "--allow-other", "--allow-delete", "--allow-overwrite"]
    words += ["--dir-mode=0777", "--file-mode=0666"]
    words += [f"--prefix={folder}/"] if folder else []
    return f"need mount-s3 mount-s3\n{shlex.join([*words, source.removeprefix('s3://'), _root(mount)])}\n"
