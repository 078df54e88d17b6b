"""`moorage function rollback` and `delete`."""

from moorage.cli.function_stops import (
    Context,
    FunctionName,
    Home,
    Json,
    Timeout,
    VersionName,
    agreed,
    chosen_format,
)
from moorage.cli.options import DryRun, Format, Kubeconfig, Output, Yes, with_cluster
from moorage.cli.output import print_data, say, tell


def rollback(
    function: FunctionName,
    version: VersionName = "",
    namespace: Home = "",
    dry_run: DryRun = False,
    timeout: Timeout = "10m",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Go back to a version (default: the last that ran before this one). No call is lost."""
    from moorage.api.durations import seconds
    from moorage.functions.commands import history

    wait = seconds(timeout)
    plan = with_cluster(
        kubeconfig, context, lambda client: history.plan_rollback(client, namespace, function, version)
    )
    if not dry_run:
        with_cluster(kubeconfig, context, lambda client: history.roll_back(client, plan, wait))
    target = plan.target
    output = chosen_format(output, json)
    if output.is_data:
        print_data(
            output, {"dryRun": dry_run, "function": plan.function.key, "version": target.metadata.name}
        )
        return
    say(f"{plan.function.key} [{'would roll' if dry_run else 'rolling'} back to {target.metadata.name}]")
    if plan.function.spec.template and not dry_run:
        tell("Its spec is changed. Change your manifest too, or the next apply undoes this.")


def delete(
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
    """Delete a function, or one version. Running calls are cut off: to let them end, undeploy it first."""
    from moorage.functions.commands import history

    plan = with_cluster(
        kubeconfig, context, lambda client: history.plan_deletion(client, namespace, function, version)
    )
    versions = [one.key for one in plan.versions]
    names = [f"function {plan.function.key}"] if plan.function else []
    names += [f"version {key}" for key in versions]
    if not dry_run:
        if not (yes or agreed(f"Delete {', '.join(names)}?")):
            return
        with_cluster(kubeconfig, context, lambda client: history.delete(client, plan))
    output = chosen_format(output, json)
    if output.is_data:
        print_data(
            output, {"dryRun": dry_run, "function": plan.function and plan.function.key, "versions": versions}
        )
        return
    for name in names:
        say(f"{name} [{'would delete' if dry_run else 'deleted'}]")
