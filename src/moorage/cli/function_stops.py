"""`moorage function kill`, `kill-all`, `undeploy`, `drain` and `undrain`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.completion import names_of
from moorage.cli.options import DryRun, Format, Kubeconfig, Output, Yes, with_cluster
from moorage.cli.output import plain, print_data, print_result, say, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.functions.commands.kill import ClusterIdentity, KillOutcome
    from moorage.functions.commands.lookup import Found
    from moorage.kube.client import Client

Context = Annotated[
    str | None, typer.Option("--context", "--compute-plane-context", help="Default: the current one.")
]
Json = Annotated[bool, typer.Option("--json", help="The same as -o json.")]
Within = Annotated[str, typer.Option("--namespace", "-n", help="Default: all namespaces.")]
Home = Annotated[
    str, typer.Option("--namespace", "-n", help="Default: the context's for a name, any for an id.")
]
FunctionName = Annotated[
    str,
    typer.Argument(
        metavar="FUNCTION",
        help="Its id, NAMESPACE/NAME, or its name in the context's namespace.",
        autocompletion=names_of("functions", namespaced=True),
    ),
]
VersionName = Annotated[
    str, typer.Argument(metavar="[VERSION]", help="Its id or its name.", show_default=False)
]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")]
Expected = Annotated[
    str | None, typer.Option("--expect-cluster-id", help="Fail unless the cluster has this id or name.")
]
Reason = Annotated[str, typer.Option(help="Kept on the killed versions.")]
Force = Annotated[
    bool, typer.Option("--force", help="Strip others' finalizers too, once the workload is gone.")
]
NoWait = Annotated[bool, typer.Option("--force", help="Do not wait for the controller.")]


def chosen_format(output: Format, json: bool) -> Format:
    return Format.JSON if json else output


def _ask(question: str) -> str:
    """The end of input is an empty answer."""
    print(plain(question), end=" ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


def agreed(question: str) -> bool:
    is_yes = _ask(f"{question} [y/N]").lower() in ("y", "yes")
    if not is_yes:
        tell("Cancelled. Nothing was changed.")
    return is_yes


def _line(outcome: "KillOutcome") -> str:
    ids = f"function={outcome.function_id or '-'} version={outcome.function_version_id or '-'}"
    return f"{outcome.namespace}/{outcome.name} {ids}" + (outcome.task and f" task={outcome.task}")


def _kill(
    kubeconfig: Path | None,
    context: str | None,
    wanted: tuple[str, str, str],
    *,
    expected: str | None,
    typed: str | None,
    reason: str,
    timeout: str,
    yes: bool,
    force: bool,
    dry_run: bool,
    output: Format,
) -> None:
    from moorage.api.durations import seconds
    from moorage.functions.commands import lookup
    from moorage.functions.commands.kill import Kill, cluster_identity, outcome_of

    wait, everything = seconds(timeout), not wanted[1]

    async def look(client: "Client") -> "tuple[ClusterIdentity, Found]":
        cluster = await cluster_identity(client, expected)
        if everything:
            return cluster, await lookup.everything(client, wanted[0], orphans=True)
        return cluster, await lookup.find(client, *wanted, orphans=True)

    cluster, victims = with_cluster(kubeconfig, context, look)
    label = cluster.name or cluster.id
    shown = [outcome_of(item, victims) for items in (victims.records, victims.idle) for item in items]
    if not everything:
        victims.require_scheduled(wanted[1])
    if shown and not dry_run:
        if everything and not label:
            raise MoorageError(
                "the cluster has no name or id to confirm: the namespace kube-system cannot be read"
            )
        for outcome in shown if everything or not yes else ():
            tell(_line(outcome))
        if everything and yes and typed != label:
            wrong = "" if typed is None else f"{quoted(typed)} is not this cluster: "
            raise MoorageError(f"{wrong}kill-all --yes also needs --confirm {label}")
        if everything and not yes and _ask(f"Type {label} to kill these {len(shown)}:") != label:
            tell("Cancelled. Nothing was changed.")
            return
        if not everything and not yes and not agreed(f"Kill these {len(shown)}?"):
            return
    outcomes = with_cluster(
        kubeconfig,
        context,
        lambda client: Kill(client, reason=reason, force=force, dry_run=dry_run, seconds=wait).run(victims),
    )
    failed, terminating = sum(bool(o.error) for o in outcomes), sum(o.terminating for o in outcomes)
    if output.is_data:
        head = {
            "clusterId": cluster.id,
            "clusterName": cluster.name,
            "requestsNamespace": wanted[0],
            "reason": reason,
        }
        print_data(
            output,
            head
            | {
                "dryRun": dry_run,
                "failedCount": failed,
                "terminatingCount": terminating,
                "affected": outcomes,
            },
        )
    else:
        accounts = {(r.metadata.namespace, r.metadata.name): r.spec.nca_id for r in victims.records}
        for outcome in outcomes:
            state = "would delete" if dry_run else "terminating" if outcome.terminating else "deleted"
            if outcome.error:
                account = accounts.get((outcome.namespace, outcome.name)) or "unknown"
                state = f"FAILED: {outcome.error}; cluster {label or 'unknown'}, account {account}"
            say(f"{_line(outcome)} [{state}]")
        if not outcomes:
            tell("Nothing is running.")
        for outcome in (one for one in outcomes if one.terminating):
            tell(f"{outcome.namespace}/{outcome.name} waits for {outcome.waiting_for}.")
        if victims.versions and outcomes and not (dry_run or failed):
            tell("Killed versions stay listed, and stay down until they are deployed again.")
    if failed or terminating:
        raise MoorageError(f"of {len(outcomes)}, {failed} failed and {terminating} are still terminating")


def kill(
    function: FunctionName,
    version: VersionName = "",
    namespace: Home = "",
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    force: Force = False,
    timeout: Timeout = "60s",
    expected: Expected = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Stop a function now, with or without the controller. It stays down until it is deployed again."""
    if not function:
        raise InputError("name a function. To kill every one, use kill-all.")
    flags = {"yes": yes, "force": force, "dry_run": dry_run}
    _kill(
        kubeconfig,
        context,
        (namespace, function, version),
        expected=expected,
        typed=None,
        reason=reason,
        timeout=timeout,
        output=chosen_format(output, json),
        **flags,
    )


def undeploy(
    function: FunctionName,
    version: VersionName = "",
    namespace: Home = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Give a version (default: all) no new calls. Its instances go when their calls have ended."""
    from moorage.functions.commands import operations

    shown = with_cluster(
        kubeconfig, context, lambda client: operations.to_undeploy(client, namespace, function, version)
    )
    keys = [one.key for one in shown]

    async def run(client: "Client") -> None:
        for one in shown:
            await operations.undeploy(client, one)

    if not dry_run:
        if not (yes or agreed(f"Undeploy {', '.join(keys)}?")):
            return
        with_cluster(kubeconfig, context, run)
    output = chosen_format(output, json)
    if output.is_data:
        print_data(output, {"dryRun": dry_run, "versions": keys})
    else:
        for key in keys:
            say(f"{key} [{'would undeploy' if dry_run else 'undeploying'}]")


def kill_all(
    namespace: Within = "",
    reason: Reason = "",
    confirm: Annotated[
        str | None, typer.Option(metavar="CLUSTER", help="With --yes: the cluster's name.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    force: Force = False,
    timeout: Timeout = "60s",
    expected: Expected = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """List every function and running task, and kill those that were listed."""
    flags = {"yes": yes, "force": force, "dry_run": dry_run}
    _kill(
        kubeconfig,
        context,
        (namespace, "", ""),
        expected=expected,
        typed=confirm,
        reason=reason,
        timeout=timeout,
        output=chosen_format(output, json),
        **flags,
    )


def drain_or_undrain(
    call: typer.Context,
    dry_run: DryRun = False,
    yes: Yes = False,
    force: NoWait = False,
    timeout: Timeout = "5m",
    expected: Expected = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    from moorage.api.durations import seconds
    from moorage.functions.commands.kill import cluster_identity
    from moorage.functions.mode import Mode, set_mode

    draining, wait = call.info_name == "drain", 0 if force else seconds(timeout)
    mode = Mode.DRAINING if draining else Mode.SERVING
    cluster = with_cluster(kubeconfig, context, lambda client: cluster_identity(client, expected))
    action = "Drain all functions" if draining else "Serve functions again"
    if dry_run or yes or agreed(f"{action} on the cluster {cluster.name or cluster.id}?"):
        done = with_cluster(
            kubeconfig, context, lambda client: set_mode(client, mode, dry_run=dry_run, wait_seconds=wait)
        )
        print_result(chosen_format(output, json), done, lambda done: say(done.message))
