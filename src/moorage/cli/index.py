"""Every command, as `moorage --help` lists it. Only the one that is run has its module imported.

To add a command, write `commands/NAME.py` with a `register(app)`, and give it a row here.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    summary: str
    module: str = ""
    """In `commands`, if it is not named after the command."""


SECTIONS = {
    "Try it": (
        Entry("up", "Start a sandbox with simulated nodes", "sandbox"),
        Entry("down", "Stop a sandbox, and keep its state", "sandbox"),
        Entry("simulate", "Replay a trace through the scheduler's own code"),
    ),
    "Run your work": (
        Entry("run", "Run a command on GPUs, and follow its logs"),
        Entry("queue", "Show what waits, why, and when it starts"),
        Entry("explain", "Say why a pod waits, or why it is where it is"),
        Entry("history", "Show what has run, or export it for the simulator"),
        Entry("function", "Deploy, call and stop GPU functions"),
    ),
    "Look at the fleet": (
        Entry("status", "Show who holds each card, and which pods wait"),
        Entry("usage", "Show GPU-hours, cost and tokens"),
        Entry("audit", "Check that nothing is over-booked"),
    ),
    "Run the fleet": (
        Entry("team", "Manage teams, with their quotas, limits and budgets"),
        Entry("commit", "Promise GPUs to a team, now or for a later window"),
        Entry("burst", "Look at the clouds, and stop or start renting"),
        Entry("rollout", "Roll packages, config and reboots across nodes"),
        Entry("fault", "See failed cards and nodes, and put them back in use"),
        Entry("drain", "Take a node out of service"),
        Entry("undrain", "Put a drained node back in service", "drain"),
        Entry("defrag", "Free whole cards or nodes with the fewest evictions"),
    ),
    "Install": (
        Entry("doctor", "Check a cluster before or after an install"),
        Entry("manifests", "Print what an install applies"),
        Entry("convert", "Rewrite the manifests of a system that Moorage replaces"),
        Entry("backup", "Save Moorage's objects in a file"),
        Entry("restore", "Make a backup's objects in a cluster", "backup"),
        Entry("clean-nodes", "Remove what stopped agents have left on their nodes", "agent"),
        Entry("completion", "Print the script that completes commands in a shell"),
    ),
    "Run by the install's pods": (
        Entry("controller", "Run the scheduler and the controllers"),
        Entry("agent", "Report a node's cards, and hand them to its containers"),
        Entry("gateway", "Take calls to functions"),
        Entry("download", "Fetch models and resources into a cache"),
        Entry("run-stage", "Run one stage of a package on a host", "run_stage"),
    ),
}
MODULE_OF = {entry.name: entry.module or entry.name for entries in SECTIONS.values() for entry in entries}
_HEAD = """\
Usage: moorage COMMAND [ARGS]...

  One control plane for a GPU fleet on Kubernetes.

Options:
  --version    Print the version
  -h, --help   Show this page, or after a command its own"""


def help_text() -> str:
    width = max(map(len, MODULE_OF))
    lines = [_HEAD]
    for title, entries in SECTIONS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {entry.name:{width}}  {entry.summary}" for entry in entries]
    return "\n".join(lines)
