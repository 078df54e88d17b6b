"""A month's usage by user: `moorage usage --by user` against the database's own time for that query.

    python -m benchmarks.history [--records 1000000] [--rounds 3]

Nine in ten of the records are in the busy month, and the rest in the quiet one before it. The database's own
time is that of one SELECT, written by hand and sent through the bare driver. Start-up is the same command on
a database with one record. Exits 1 if the command takes more than twice the SELECT, plus start-up.
"""

import argparse
import contextlib
import json
import math
import sqlite3
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from statistics import median

import psycopg

from moorage.cli.output import print_table
from tests.support.history import new_history
from tests.support.postgres import running_postgres

TARGET = 2
FEBRUARY, MARCH, APRIL = (datetime(2027, month, 1, tzinfo=UTC).timestamp() for month in (2, 3, 4))
MONTHS = {"busy": (MARCH, APRIL), "quiet": (FEBRUARY, MARCH)}


def fill(connection, count):
    """Of 500 users in 50 teams. Each runs for up to 8 hours, and the last still run."""
    quiet = max(count // 10, 1)
    submitted = (
        f"CASE WHEN n < {quiet} THEN {FEBRUARY} + n * {(MARCH - FEBRUARY) / quiet}"
        f" ELSE {MARCH} + (n - {quiet}) * {(APRIL - MARCH - 100) / max(count - quiet, 1)} END"
    )
    connection.execute(f"""
        CREATE TEMPORARY TABLE runs AS
        WITH RECURSIVE numbers(n) AS (
            SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1})
        SELECT '00000000-0000-4000-8000-' || (100000000000 + n) AS uid, 'team-' || (n * 7919 % 50) AS team,
            'user-' || (n * 7919 % 500) || '@example.com' AS who, 'NVIDIA H' || (100 + n % 3) AS model,
            1 + n % 8 AS cards, CAST({submitted} AS DOUBLE PRECISION) AS submitted,
            60 + n * 104729 % 28800 AS seconds
        FROM numbers""")
    ended = f"CASE WHEN submitted + seconds < {APRIL} THEN submitted + seconds END"
    state = f"CASE WHEN submitted + seconds < {APRIL} THEN 'Completed' ELSE 'Running' END"
    for statement in (
        "INSERT INTO moorage_workloads SELECT uid, team, 'Pod', uid, team, who, submitted, NULL FROM runs",
        "INSERT INTO moorage_pods SELECT uid, uid, team, uid, '', team, who, 'node', FALSE, model,"
        f" cards, cards, '{{}}', submitted, submitted + 30, {ended}, {state}, NULL, NULL FROM runs",
        f"INSERT INTO moorage_spans SELECT uid, model, submitted + 30, {ended}, cards, team, team, who"
        " FROM runs",
        f"UPDATE moorage_progress SET through = {APRIL}",
        "DROP TABLE runs",
    ):
        connection.execute(statement)
    connection.commit()


def own_query(connection, since, until):
    is_sqlite = isinstance(connection, sqlite3.Connection)
    least, greatest = ("min", "max") if is_sqlite else ("least", "greatest")
    seconds = f"{least}(coalesce(ended, {APRIL:.0f}), {until:.0f}) - {greatest}(started, {since:.0f})"
    rows = connection.execute(
        f"SELECT user_name, sum(gpus * ({seconds})) / 3600 FROM moorage_spans"
        f" WHERE started < {until:.0f} AND (ended > {since:.0f} OR ended IS NULL) GROUP BY user_name"
    )
    return dict(rows.fetchall())


def command(url, since, until):
    first, last = (f"{datetime.fromtimestamp(instant, UTC):%Y-%m-%d}" for instant in (since, until - 1))
    arguments = [
        "usage",
        "--by=user",
        f"--since={first}",
        f"--until={last}",
        f"--database={url}",
        "-o",
        "json",
    ]
    done = subprocess.run([sys.executable, "-m", "moorage", *arguments], capture_output=True, check=True)
    return {row["user"]: row["gpuHours"] for row in json.loads(done.stdout)}


def timed(call, *arguments):
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


@contextlib.contextmanager
def filled(url, count):
    new_history(url).close()
    is_sqlite = url.startswith("sqlite")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)
    with contextlib.closing(connection):
        fill(connection, count)
        if not is_sqlite:
            # As autovacuum would have, by then.
            connection.autocommit = True
            connection.execute("VACUUM ANALYZE moorage_spans, moorage_workloads")
        yield connection


def measure(name, small_url, url, options):
    """A row of the table for each month."""
    with filled(small_url, 1), filled(url, options.records) as connection:
        for month, period in MONTHS.items():
            rounds = []
            for _ in range(options.rounds):
                own_seconds, expected = timed(own_query, connection, *period)
                seconds, found = timed(command, url, *period)
                assert found.keys() == expected.keys()
                assert all(math.isclose(found[user], expected[user], abs_tol=1e-5) for user in expected)
                rounds.append((own_seconds, timed(command, small_url, *period)[0], seconds))
            own, start_up, whole = map(median, zip(*rounds, strict=True))
            yield name, month, own, start_up, whole, (whole - start_up) / own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = list(
            measure("SQLite", f"sqlite:///{folder}/small.db", f"sqlite:///{folder}/large.db", options)
        )
    with running_postgres() as server:
        rows += measure("PostgreSQL", server.new_database(), server.new_database(), options)
    print_table(
        ("DATABASE", "MONTH", "ITS OWN s", "START-UP s", "COMMAND s", "RATIO"),
        ((name, month, *(f"{figure:.2f}" for figure in figures)) for name, month, *figures in rows),
    )
    sys.exit(any(row[-1] > TARGET for row in rows))


if __name__ == "__main__":
    main()
