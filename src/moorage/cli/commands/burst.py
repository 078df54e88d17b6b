"""`moorage burst`. The controller publishes what it sees in the pools, so only `check` needs a cloud key."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.burst_claims import PoolFilter, get, list_claims, pools_named
from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    Yes,
    confirm,
    object_name,
    run_until_stopped,
    with_cluster,
)
from moorage.cli.output import print_data, print_table, say, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.burst.commands.check import Plan, Report
    from moorage.kube.client import Client

Pool = Annotated[str | None, object_name("nodepool", "[POOL]", about="Default: every NodePool.")]


def offers(
    pool: PoolFilter = None,
    gpu: Annotated[str | None, typer.Option(help="Only this type of card, such as h100.")] = None,
    catalog: Annotated[
        Path | None, typer.Option(help="Check and show this CSV catalog, or folder of them, with no cluster.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what the pools' providers sell, cheapest first."""
    import msgspec

    from moorage.burst.catalog import folded, read_catalog

    if catalog:
        files = sorted(catalog.glob("*.csv")) if catalog.is_dir() else [catalog]
        if not files:
            raise InputError(f"{catalog} holds no .csv file")
        found = [("", price.listed(file.stem)) for file in files for price in read_catalog(file)]
    else:
        pools = with_cluster(kubeconfig, context, lambda client: pools_named(client, pool))
        found = [(one.key, offer) for one in pools for offer in one.status.offers]
        for one in pools:
            for condition in one.status.conditions:
                if condition.message:
                    tell(f"note: NodePool {one.key}: {condition.message}")
    types = sorted({offer.accelerator_type for _, offer in found})
    found = [pair for pair in found if not gpu or folded(pair[1].accelerator_type) == folded(gpu)]
    if gpu and types and not found:
        tell(f"note: no offer is for {quoted(gpu)}. The types are: {', '.join(types)}.")
    found.sort(key=lambda pair: pair[1].hourly_usd)
    if output.is_data:
        print_data(
            output,
            [{"pool": name, "available": False, **msgspec.to_builtins(offer)} for name, offer in found],
        )
        return
    print_table(
        ("POOL", "PROVIDER", "TIER", "TYPE", "COUNT", "MiB", "USD/H", "AVAILABLE", "REGION", "UPDATED", "ID"),
        (
            (
                *(name or "-", o.provider, o.capacity_type, o.accelerator_type, o.gpu_count or "each"),
                *(
                    o.memory_mib or "-",
                    f"{o.hourly_usd:.3f}",
                    "yes" if o.available else "no",
                    o.region or "-",
                ),
                *(o.updated or "-", o.accelerator_id),
            )
            for name, o in found
        ),
    )


def orphans(
    pool: PoolFilter = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show this installation's instances that no claim accounts for, as the controller last saw them."""
    pools = with_cluster(kubeconfig, context, lambda client: pools_named(client, pool))
    found = {(o.provider, o.instance_id): o for one in pools for o in one.status.orphans}.values()
    if output.is_data:
        print_data(output, list(found))
    elif not found:
        say("No orphans.")
    else:
        print_table(
            ("PROVIDER", "INSTANCE", "NAME", "REGION", "USD/H", "DELETED AT"),
            (
                (o.provider, o.instance_id, o.name, o.region or "-", f"{o.hourly_usd:.2f}", when)
                for o in found
                for when in [f"{o.delete_at:%Y-%m-%dT%H:%M:%SZ}" if o.delete_at else "never"]
            ),
        )


def _switch(
    paused: bool, name: str | None, dry_run: bool, yes: bool, kubeconfig: Path | None, context: str | None
) -> None:
    from moorage.api.v1alpha1.node_claims import NODE_CLAIMS
    from moorage.api.v1alpha1.pools import NODE_POOLS

    async def switch(client: "Client") -> None:
        pools = [pool for pool in await pools_named(client, name) if pool.spec.paused != paused]
        word, names = "paused" if paused else "resumed", {pool.key for pool in pools}
        if not pools:
            tell(f"There is nothing to be {word}.")
            return
        if not paused:
            stored = await client.list(NODE_CLAIMS)
            waiting = sum(
                c.spec.pool_ref in names and not (c.status.attempt or c.status.ending) for c in stored
            )
            tell(f"Pods that wait, and may be rented at once: {waiting}.")
            confirm("Resume, which can spend money?", yes=yes or dry_run)
        for pool in pools:
            if not dry_run:
                await client.patch(NODE_POOLS, pool, {"spec": {"paused": paused}})
            say(f"NodePool {pool.key} {'would be' if dry_run else 'is'} {word}.")

    with_cluster(kubeconfig, context, switch)


def pause(
    pool: Pool = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Rent nothing new. What runs keeps running."""
    _switch(True, pool, dry_run, yes, kubeconfig, context)


def resume(
    pool: Pool = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Rent again."""
    _switch(False, pool, dry_run, yes, kubeconfig, context)


def check(
    pool: Annotated[str, object_name("nodepool", "POOL", about="The NodePool whose providers to use.")],
    provider: Annotated[str | None, typer.Option(help="Default: the one with the cheapest instance.")] = None,
    gpu: Annotated[str, typer.Option(help="Rent this type of card. Default: whatever is cheapest.")] = "",
    image: Annotated[str, typer.Option(help="A public image with sh and coreutils.")] = "ubuntu:24.04",
    job_seconds: Annotated[int, typer.Option(min=1, max=3000, help="How long the job runs.")] = 120,
    minutes: Annotated[int, typer.Option(min=1, max=60, help="When to give up, and delete it.")] = 15,
    config: Config = None,
    overrides: Overrides = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Rent the cheapest instance with your own key, test the provider on it, and delete it."""
    from moorage.burst.commands.check import Check, cheapest, open_clouds
    from moorage.burst.settings import BurstSettings
    from moorage.runtime.settings import Settings

    if job_seconds >= minutes * 60:
        raise InputError("--job-seconds must be less than --minutes")
    settings = Settings(config, overrides or ()).section("burst", BurstSettings)
    spec = with_cluster(kubeconfig, context, lambda client: pools_named(client, pool))[0].spec
    names = [entry.name for entry in spec.providers]
    if provider and provider not in names:
        raise InputError(
            f"--provider: NodePool {pool} has no {quoted(provider)}. Use one of: {', '.join(names)}."
        )
    agreed: list[Plan] = []
    reports: list[Report] = []

    async def with_plan(*, rent: bool) -> None:
        clouds = await open_clouds(spec, settings, provider)
        try:
            plan = cheapest(spec, clouds, image=image, gpu=gpu, job_seconds=job_seconds, seconds=minutes * 60)
            if not rent:
                agreed.append(plan)
            elif plan.most_usd > agreed[0].most_usd:
                raise MoorageError("the price has risen since it was shown. Nothing was rented.")
            else:
                reports.append(await Check(plan, settings, tell).run())
        finally:
            for cloud in clouds.values():
                if cloud.provider:
                    await cloud.provider.close()

    # The question is asked between two event loops, where Ctrl-C answers it.
    run_until_stopped(with_plan(rent=False))
    if not agreed:
        raise typer.Abort
    _show_plan(agreed[0])
    if dry_run:
        return
    confirm("Rent it?", yes=yes)
    run_until_stopped(with_plan(rent=True))
    if not reports:
        raise typer.Abort
    _show_report(reports[0], output)
    if not reports[0].passed:
        raise typer.Exit(1)


def _show_plan(plan: "Plan") -> None:
    from moorage.burst.decisions.offers import label

    tell(f"The check rents {label(plan.offer.scope)} at ${plan.offer.hourly_usd:.3f}/h.")
    most_usd = math.ceil(plan.most_usd * 100) / 100
    tell(
        f"It gives up after {plan.seconds / 60:.0f} minutes, so it costs at most ${most_usd:.2f}, plus disk."
    )


def _show_report(report: "Report", output: Format) -> None:
    if output.is_data:
        print_data(output, report)
        return
    verdicts = {True: "ok", False: "FAILED", None: "-"}
    say(f"{report.offer} at ${report.hourly_usd:.3f}/h. The check cost about ${report.cost_usd:.3f}.")
    print_table(
        ("RESULT", "QUESTION", "ANSWER"), ((verdicts[r.ok], r.question, r.answer) for r in report.results)
    )


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Look at the clouds, and stop or start renting.")
    group.command("list")(list_claims)
    for command in (get, offers, orphans, pause, resume, check):
        group.command()(command)
    app.add_typer(group, name="burst")
