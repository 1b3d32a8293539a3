"""A run's guarantee, in words for someone who must sign it."""

import math

from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.statement import condition, shared_lines, shown
from silotune.report.page import Section
from silotune.report.tables import Table, number
from silotune.schema.run import Guarantee, Summary

_NEVER_COVERED = [
    "Other runs on the same people, tuning included. Each adds its own epsilon and delta.",
    "What is true of patients in general. The model is meant to learn that.",
    "Each site's name, declared size and labels; when it answers; and whether it crashes.",
    "The data on which the base model was trained.",
]


def guarantee_section(summary: Summary, title: str = "The guarantee", warning: str = "") -> Section:
    sites = {name: site.privacy for name, site in summary.sites.items()}
    first = next(iter(sites.values()))
    words = mechanism_named(first.mechanism).explain(first)
    protected, whom, warning = words.protected, words.from_whom, f"{words.warning} {warning}".strip()
    if first.epsilon is None:
        return Section(title, [("What is protected", protected)], warning=warning)
    if any(each.unit == "row" for each in sites.values()):
        protected += " Where the unit is a row, someone with several rows is protected less."
    if summary.simulated:
        whom += " This run was a simulation: whoever ran it held every site's files."
    facts: list[tuple[str, str | list[str]]] = [
        ("What is protected", protected),
        ("From whom", whom),
        ("How strongly", words.method),
        ("Not covered", [*summary.caveats, *shared_lines(summary.shared_records), *_NEVER_COVERED]),
    ]
    header = ["Site", "Unit", "Epsilon", "Delta", "Factor e^epsilon", "Budget used"]
    rows = [[name, *_bound(each)] for name, each in sites.items()]
    if first.dishonest_sites:
        header[2:3] = [f"Epsilon, if {condition(first.dishonest_sites)}", "Epsilon, if all collude"]
        for row, each in zip(rows, sites.values(), strict=True):
            row.insert(3, shown(each.epsilon_if_all_collude or math.inf))
    return Section(title, facts, tables=[Table("", header, rows)], warning=warning)


def _bound(privacy: Guarantee) -> list[str]:
    assert privacy.epsilon is not None
    assert privacy.delta is not None
    factor = f"{math.ceil(100 * math.exp(privacy.epsilon)) / 100:,.2f}" if privacy.epsilon < 14 else "over a million"
    return [privacy.unit, shown(privacy.epsilon), shown(privacy.delta), factor, number(privacy.budget_used, ".0%")]
