"""The script that a machine boots with: run the container, tell the console how it ended, and power off."""

import re
import shlex

from moorage.burst.workload import Workload

LARGEST = 16 * 1024
PULL_FAILED = "pull"
_MARK = re.compile(rf"^moorage-exit ([0-9]{{1,3}}|{PULL_FAILED})\s*$", re.MULTILINE)


def boot_script(workload: Workload) -> str:
    run = ["docker", "run", "--detach", "--name=workload", "--gpus=all", "--shm-size=8g"]
    run += [] if workload.finite else ["--restart=always"]
    run += [f"--env={name}={value}" for name, value in workload.env.items()]
    run += [f"--publish={port.number}:{port.number}" for port in workload.published]
    run += [f"--workdir={workload.working_dir}"] if workload.working_dir else []
    run += [f"--entrypoint={workload.command[0]}"] if workload.command else []
    run += [workload.image, *workload.command[1:], *workload.args]
    pull = f"docker pull {shlex.quote(workload.image)}"
    if login := workload.login:
        words = ["docker", "login", f"--username={login.username}", "--password-stdin", login.server]
        pull = f"printf %s {shlex.quote(login.password)} | {shlex.join(words)} && {pull}"
    ending = 'finish "$(docker wait workload)"' if workload.finite else ""
    # The pause lets EC2 copy the console before the machine is gone.
    return f"""#!/bin/bash
finish() {{ printf '\\nmoorage-exit %s\\n' "$1" | tee /dev/console; sleep 15; shutdown -h now; exit; }}
fetch() {{ {pull}; }}
systemctl start docker
fetch || {{ sleep 10; fetch; }} || finish {PULL_FAILED}
{shlex.join(run)} || finish 127
{ending}
"""


def outcome(console: str) -> str:
    """An exit code, PULL_FAILED, or nothing."""
    return str((_MARK.findall(console) or [""])[-1])
