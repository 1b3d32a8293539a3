"""A run's guarantee, in words for someone who must sign it."""

import math

from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.statement import best_guess, condition, shared_lines, shown
from silotune.report.page import Section
from silotune.report.tables import Table, number
from silotune.schema.run import Guarantee, Summary

_NEVER_COVERED = [
    "Other runs on the same people, tuning included. Each adds its own epsilon and delta.",
    "What is true of patients in general. The model is meant to learn that.",
    "Each site's name, declared size and labels; when it answers; and whether it crashes.",
    "The data on which the base model was trained.",
]


def caveats_section(summary: Summary) -> Section:
    """Only those that apply to this run."""
    proved = [site.privacy for site in summary.sites.values() if site.privacy.epsilon is not None]
    points = [*summary.caveats, *shared_lines(summary.shared_records)] if proved else []
    if any(each.unit == "row" for each in proved):
        points.insert(0, "The guarantee is for each row, so someone with several rows is protected less.")
    if proved and summary.simulated:
        points.insert(0, "This run was a simulation, so whoever ran it held every site's files.")
    return Section("Caveats of this run", points=points)


def guarantee_section(summary: Summary, title: str = "The guarantee in full") -> Section:
    sites = {name: site.privacy for name, site in summary.sites.items()}
    first = next(iter(sites.values()))
    if first.epsilon is None:
        return Section(title)
    words = mechanism_named(first.mechanism).explain(first)
    facts: list[tuple[str, str | list[str]]] = [
        ("What is protected", words.protected),
        ("From whom", words.from_whom),
        ("How strongly", words.method),
        ("No run's guarantee covers", _NEVER_COVERED),
    ]
    header = ["Site", "Unit", "Epsilon", "Delta", "The best guess is right", "Job's budget used"]
    rows = [[name, *_bound(each)] for name, each in sites.items()]
    note = "The guess is whether one unit took part. The guesser knows everything else, and starts at even odds."
    if first.dishonest_sites:
        header[2:3] = [f"Epsilon, if {condition(first.dishonest_sites)}", "Epsilon, if all collude"]
        note += " The figure is for the first epsilon."
        for row, each in zip(rows, sites.values(), strict=True):
            row.insert(3, shown(each.epsilon_if_all_collude or math.inf))
    return Section(title, facts, tables=[Table("", header, rows, note)])


def _bound(privacy: Guarantee) -> list[str]:
    assert privacy.epsilon is not None
    assert privacy.delta is not None
    guess, used = best_guess(privacy.epsilon, privacy.delta), number(privacy.budget_used, ".0%")
    return [privacy.unit, shown(privacy.epsilon), shown(privacy.delta), guess, used]
