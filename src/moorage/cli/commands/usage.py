"""`moorage usage`."""

import os
import sys
from datetime import date
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from moorage.cli.history_access import DatabaseUrl, warn_if_stale, with_history
from moorage.cli.options import AllNamespaces, Config, Context, Format, Kubeconfig, Overrides, with_cluster
from moorage.cli.output import print_data, print_table, say, tell
from moorage.errors import InputError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.teams import Period
    from moorage.cli.history_usage import Report
    from moorage.cli.token_usage import TokenRow
    from moorage.history.commands.sources import Source
    from moorage.history.decisions.questions import Dimension, Totals
    from moorage.kube.client import Client
    from moorage.teams.decisions.usage import UsageRow


class By(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    ALL = "all"


class UsageFormat(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"


_FOR_PEOPLE = (UsageFormat.TABLE, UsageFormat.WIDE)


class _Asked(NamedTuple):
    period: "Period | None"
    since: date
    until: date
    team: str | None
    namespace: str | None
    """Empty for all of them, and None for all that the user may see."""

    def wants(self, team: str) -> bool:
        return self.team is None or team in (self.team, f"namespace/{self.team}")


def usage(
    period: Annotated[By, typer.Option(help="One row for each team and each of these, in UTC.")] = By.MONTH,
    since: Annotated[str | None, typer.Option(metavar="DAY", help="The first day, as 2027-01-07.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day.")] = None,
    team: Annotated[str | None, typer.Option(help="Only this team.")] = None,
    by: Annotated[
        str | None, typer.Option(help="From history: a comma list of team, namespace, user and model.")
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL=USD", help="From history: an hour's price, as H100=2.50. * is any other."
        ),
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Only its team; with --by, only it. Default: all that you may see."
        ),
    ] = None,
    all_namespaces: AllNamespaces = False,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Only language models' tokens. JSON and CSV have them only so.")
    ] = False,
    output: Annotated[
        UsageFormat, typer.Option("--output", "-o", help="How to print the result.")
    ] = UsageFormat.TABLE,
    database: DatabaseUrl = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show GPU-hours, idle committed hours, cloud cost and tokens by team, or GPU-hours by user and model."""
    from moorage.api.v1alpha1.teams import Period

    first, last = _day("--since", since, date.min), _day("--until", until, date.max)
    if last < first:
        raise InputError(f"--until {last} is before --since {first}")
    if tokens and (by or price or namespace):
        raise InputError("--tokens cannot be combined with --by, --price or -n. Use --team.")
    reads_history = by is not None or bool(price)
    if not reads_history and database not in (None, os.environ.get("MOORAGE_HISTORY_URL")):
        raise InputError("--database is read only with --by or --price. Add --by team.")
    span = None if period is By.ALL else Period(period)
    asked = _Asked(span, first, last, team, "" if all_namespaces else namespace)
    if not reads_history:
        rows, counted = with_cluster(
            kubeconfig,
            context,
            lambda client: _read_teams(client, asked, output, config, overrides, tokens=tokens),
        )
        if tokens:
            _print_tokens(counted, output)
        else:
            _print_teams(rows, counted, output)
        return

    from moorage.cli.history_usage import read_dimensions, read_prices, report, to_ask, unused_prices

    dimensions = read_dimensions("team" if by is None else by)
    prices = read_prices(price)
    read = partial(_read_history, asked, to_ask(dimensions, prices))
    totals = with_history(database, kubeconfig, context, read)
    _print_report(report(totals, dimensions, prices), output)
    for words in unused_prices(totals, dimensions, prices):
        tell(f"warning: --price {quoted(words)} fits no model in this usage. --by model lists them.")
    warn_if_stale(totals.through)


async def _scope(client: "Client", asked: _Asked) -> str:
    """The namespace to ask in, or "" for the whole fleet."""
    from moorage.kube.queries import may_read_the_fleet

    if asked.namespace is not None:
        return asked.namespace
    return "" if await may_read_the_fleet(client) else client.namespace


async def _read_history(
    asked: _Asked, by: "tuple[Dimension, ...]", source: "Source", client: "Client | None"
) -> "Totals":
    from moorage.history.decisions.questions import UsageQuestion

    namespace = await _scope(client, asked) if client else asked.namespace or ""
    question = UsageQuestion(
        by=by,
        period=asked.period,
        since=asked.since,
        until=asked.until,
        namespace=namespace,
        team=asked.team or "",
    )
    totals: Totals = await source(question)
    return totals


async def _read_teams(
    client: "Client",
    asked: _Asked,
    output: UsageFormat,
    config: Path | None,
    overrides: list[str] | None,
    *,
    tokens: bool,
) -> "tuple[list[UsageRow], list[TokenRow]]":
    from moorage.cli.token_usage import token_records, token_rows
    from moorage.kube.queries import ask
    from moorage.teams.decisions.usage import UsageRow

    namespace = "" if tokens else await _scope(client, asked)
    counted = []
    if tokens or (output in _FOR_PEOPLE and not namespace):
        counted = token_rows(
            await token_records(client, required=tokens), asked.period, asked.since, asked.until
        )
    rows: list[UsageRow] = []
    if namespace:
        arguments = {"period": asked.period, "since": asked.since, "until": asked.until}
        rows = await ask(client, namespace, "usage", arguments, list[UsageRow])
    elif not tokens:
        from moorage.controller.components import snapshot
        from moorage.placement.model.pausable import finish
        from moorage.runtime.settings import Settings
        from moorage.teams.controllers.teams import open_meter

        runtime, _ = await snapshot(client, Settings(config, overrides or ()))
        rows = finish(open_meter(runtime)).usage.rows(asked.period, asked.since, asked.until)
    return [row for row in rows if asked.wants(row.team)], [row for row in counted if asked.wants(row.team)]


def _print_teams(rows: "list[UsageRow]", counted: "list[TokenRow]", output: UsageFormat) -> None:
    from moorage.tables import write_table

    cells = [(r.period, r.team, r.gpu_hours, r.idle_committed_hours, r.cloud_usd) for r in rows]
    if output is UsageFormat.CSV:
        write_table(sys.stdout, ("period", "team", "gpu_hours", "idle_committed_hours", "cloud_usd"), cells)
    elif output not in _FOR_PEOPLE:
        print_data(Format(output), rows)
    elif rows:
        print_table(
            ("PERIOD", "TEAM", "GPU-HOURS", "IDLE COMMITTED HOURS", "CLOUD USD"),
            ((when, who, f"{used:.3f}", f"{idle:.3f}", f"{usd:.2f}") for when, who, used, idle, usd in cells),
        )
    elif not counted:
        tell("No usage is recorded for that.")
    if counted:
        say()
        _print_tokens(counted, output)


def _print_report(report: "Report", output: UsageFormat) -> None:
    if output is UsageFormat.CSV:
        from moorage.tables import write_table

        write_table(sys.stdout, report.columns, report.cells)
    elif output not in _FOR_PEOPLE:
        print_data(Format(output), report.objects)
    elif report.cells:
        headers = [name.replace("_hours", "-hours").replace("_", " ").upper() for name in report.columns]
        print_table(headers, report.for_people)
    else:
        tell("No usage is recorded for that.")


def _print_tokens(rows: "list[TokenRow]", output: UsageFormat) -> None:
    import msgspec

    from moorage.cli.token_usage import COLUMNS
    from moorage.tables import write_table

    cells = [msgspec.structs.astuple(row) for row in rows]
    if output is UsageFormat.CSV:
        write_table(sys.stdout, COLUMNS, cells)
    elif output not in _FOR_PEOPLE:
        print_data(Format(output), rows)
    elif rows:
        print_table([name.replace("_", " ").upper() for name in COLUMNS], cells)
    else:
        tell("No tokens are recorded for that.")


def _day(option: str, text: str | None, default: date) -> date:
    try:
        return default if text is None else date.fromisoformat(text)
    except ValueError as error:
        raise InputError(f"{option}: {quoted(text or '')} is not a day such as 2027-01-07") from error


def register(app: typer.Typer) -> None:
    app.command()(usage)
