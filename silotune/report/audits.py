"""Audits in a report."""

from collections.abc import Mapping

from silotune.report import charts
from silotune.report.audit_tables import audit_tables
from silotune.report.page import Section, page
from silotune.schema.audit import Audit

_WARNING = (
    "These figures are exact, and were made from the training and held-out records. No guarantee covers them. An "
    "attack that finds nothing does not rule out a stronger one."
)


def audit_report(audit: Audit) -> str:
    return page("Silotune audit", audit.model, [audit_section({"": audit})])


def audit_section(audits: Mapping[str, Audit]) -> Section:
    """By arm. A lone audit goes under the empty name."""
    facts: list[tuple[str, str | list[str]]] = []
    pictures: list[charts.Chart] = []
    leaks: dict[str, dict[int, float]] = {}
    for arm, audit in audits.items():
        of = f" of {arm}" if arm else ""
        if audit.reasons:
            facts.append((f"The gate{of}: {audit.verdict}", audit.reasons))
        if audit.membership:
            pictures.append(charts.roc(f"Membership attacks{of}", {a: x.roc for a, x in audit.membership.items()}))
        for stage in audit.memorization.rounds if audit.memorization else ():
            for leak in stage.canaries:
                if leak.secrets is not None and leak.group in (("repeated",) if arm else ("repeated", "once")):
                    leaks.setdefault(arm or leak.group, {})[stage.round] = leak.secrets
    if leaks:
        whose = "repeated canaries'" if "" not in audits else "canaries'"
        pictures.append(charts.lines(f"Share of the {whose} secrets given up", leaks, shares=True))
    if notes := list(dict.fromkeys(note for audit in audits.values() for note in audit.notes)):
        facts.append(("Notes", notes))
    return Section("Audit", facts, pictures, audit_tables(audits), _WARNING)
