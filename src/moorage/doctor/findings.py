"""What a check reports."""

from collections.abc import Iterable
from enum import StrEnum

import msgspec


class Severity(StrEnum):
    BLOCKER = "blocker"
    """Something does not work, or would stop working."""
    WARNING = "warning"


class Check(StrEnum):
    VERSIONS = "versions"
    RIGHTS = "rights"
    INSTALL = "install"
    PRIORITY = "priority"
    WEBHOOK = "webhook"
    NODES = "nodes"
    RIVALS = "rivals"
    DEVICES = "devices"
    HAMI = "hami"
    PODS = "pods"
    PROBE = "probe"


class Diagnosis(msgspec.Struct):
    severity: Severity
    check: Check
    subjects: list[str]
    problem: str
    fix: str


def blocker(check: Check, subject: str, problem: str, fix: str) -> Diagnosis:
    return Diagnosis(Severity.BLOCKER, check, [subject], problem, fix)


def warning(check: Check, subject: str, problem: str, fix: str) -> Diagnosis:
    return Diagnosis(Severity.WARNING, check, [subject], problem, fix)


def merged(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    """One for each problem, with all its subjects. Blockers come first."""
    by_problem: dict[tuple[Severity, Check, str, str], dict[str, None]] = {}
    for finding in findings:
        subjects = by_problem.setdefault((finding.severity, finding.check, finding.problem, finding.fix), {})
        subjects.update(dict.fromkeys(finding.subjects))
    found = [
        Diagnosis(severity, check, list(subjects), problem, fix)
        for (severity, check, problem, fix), subjects in by_problem.items()
    ]
    return sorted(found, key=lambda finding: finding.severity is not Severity.BLOCKER)
