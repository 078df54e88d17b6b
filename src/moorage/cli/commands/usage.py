"""`moorage usage`."""

import sys
from datetime import date
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import Config, Context, Kubeconfig, Overrides, with_cluster
from moorage.cli.output import print_json, print_table, say, tell
from moorage.errors import InputError, quoted

if TYPE_CHECKING:
    from moorage.cli.token_usage import TokenRow


class By(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    ALL = "all"


class UsageFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def usage(
    period: Annotated[By, typer.Option(help="One row for each team and each of these, in UTC.")] = By.MONTH,
    since: Annotated[str | None, typer.Option(metavar="DAY", help="The first day, as 2027-01-07.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day.")] = None,
    team: Annotated[str | None, typer.Option(help="Only this team.")] = None,
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Only language models' tokens. JSON and CSV have them only so.")
    ] = False,
    output: Annotated[
        UsageFormat, typer.Option("--output", "-o", help="How to print the result.")
    ] = UsageFormat.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show GPU-hours, idle committed hours, cloud cost and tokens, by team and period."""
    from moorage.api.v1alpha1.teams import Period
    from moorage.cli.token_usage import token_records, token_rows
    from moorage.controller.components import snapshot
    from moorage.placement.model.pausable import finish
    from moorage.runtime.settings import Settings
    from moorage.tables import write_table
    from moorage.teams.controllers.teams import open_meter

    first, last = _day("--since", since, date.min), _day("--until", until, date.max)
    if last < first:
        raise InputError(f"--until {last} is before --since {first}")
    span = None if period is By.ALL else Period(period)
    counted = []
    if tokens or output is UsageFormat.TABLE:
        records = with_cluster(kubeconfig, context, lambda client: token_records(client, required=tokens))
        counted = token_rows(records, span, first, last)
        counted = [row for row in counted if team is None or row.team in (team, f"namespace/{team}")]
    if tokens:
        _print_tokens(counted, output)
        return
    settings = Settings(config, overrides or ())
    runtime, _ = with_cluster(kubeconfig, context, lambda client: snapshot(client, settings))
    meter = finish(open_meter(runtime))
    rows = meter.usage.rows(span, first, last)
    rows = [row for row in rows if team is None or row.team in (team, f"namespace/{team}")]
    cells = [(r.period, r.team, r.gpu_hours, r.idle_committed_hours, r.cloud_usd) for r in rows]
    if output is UsageFormat.JSON:
        print_json(rows)
    elif output is UsageFormat.CSV:
        write_table(sys.stdout, ("period", "team", "gpu_hours", "idle_committed_hours", "cloud_usd"), cells)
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


def _print_tokens(rows: "list[TokenRow]", output: UsageFormat) -> None:
    import msgspec

    from moorage.cli.token_usage import COLUMNS
    from moorage.tables import write_table

    cells = [msgspec.structs.astuple(row) for row in rows]
    if output is UsageFormat.JSON:
        print_json(rows)
    elif output is UsageFormat.CSV:
        write_table(sys.stdout, COLUMNS, cells)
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
    app.command(rich_help_panel="Look at the fleet")(usage)
