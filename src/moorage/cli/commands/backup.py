"""`moorage backup` and `moorage restore`."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from moorage.cli.options import Context, DryRun, Format, Kubeconfig, Output, Yes, confirm, with_cluster
from moorage.cli.output import print_data, print_table, tell
from moorage.errors import InputError, MoorageError


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it; - is stdout.")],
    secrets: Annotated[
        bool, typer.Option("--secrets", help="Also save the secrets that were given through the gateway.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Save Moorage's objects in a file, for `moorage restore`."""
    from moorage.install.backup import encode_backup, lacks_secrets, take_backup

    _refuse_other_file(file)
    items = with_cluster(kubeconfig, context, lambda client: take_backup(client, secrets=secrets))
    _write(file, encode_backup(items))
    counts = Counter(item["kind"] for item in items)
    listed = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    tell(f"Saved {len(items)} objects: {listed or 'the cluster has none'}.")
    if lacks_secrets(items):
        tell("warning: some versions, tasks or registry logins have secrets, which only --secrets saves.")


def _refuse_other_file(file: Path) -> None:
    from moorage.documents import read_bytes
    from moorage.install.backup import LARGEST_BACKUP_MIB, decode_backup

    if str(file) == "-" or not file.is_file() or not file.stat().st_size:
        return
    try:
        decode_backup(read_bytes(file, LARGEST_BACKUP_MIB), str(file))
    except InputError as error:
        raise InputError(f"{file} exists and is no backup, so it is kept. Name another file.") from error


def _write(file: Path, content: bytes) -> None:
    """Only its owner can read the file, and an older backup there stays until this one is whole."""
    if str(file) == "-":
        sys.stdout.buffer.write(content)
        return
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a plain file. For stdout, write -.")
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            handle, draft = tempfile.mkstemp(dir=folder)
            with os.fdopen(handle, "wb") as stream:
                stream.write(content)
            Path(draft).replace(file)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `moorage backup` wrote; - reads stdin.")],
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Make a backup's objects in a cluster whose controllers are stopped. Those that exist are left alone."""
    from moorage.documents import read_bytes
    from moorage.install import backup

    items = backup.decode_backup(read_bytes(file, backup.LARGEST_BACKUP_MIB), str(file))
    with_cluster(kubeconfig, context, backup.require_install)
    if not dry_run:
        with_cluster(kubeconfig, context, backup.require_no_leader)
        confirm(f"Restore {len(items)} objects? Rollouts may then reboot nodes, and pools spend.", yes=yes)
    outcomes = with_cluster(
        kubeconfig, context, lambda client: backup.restore(client, items, dry_run=dry_run)
    )
    if output.is_data:
        print_data(output, [outcome._asdict() for outcome in outcomes])
    else:
        suffix = " (dry run)" if dry_run else ""
        rows = ((o.kind, o.key, f"{o.result}{suffix}", o.error) for o in outcomes)
        print_table(("KIND", "NAME", "RESULT", "ERROR"), rows)
    if failed := sum(outcome.result is backup.Result.FAILED for outcome in outcomes):
        raise MoorageError(f"{failed} of {len(items)} objects were refused. Mend that, and run this again.")


def register(app: typer.Typer) -> None:
    for command in (backup, restore):
        app.command()(command)
