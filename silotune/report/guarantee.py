"""A run's guarantee, in words for someone who must sign it."""

import math

from silotune.privacy.statement import shared_lines, shown
from silotune.report.page import Section
from silotune.report.tables import Table, number
from silotune.schema.run import Guarantee, Summary

_NEVER_COVERED = [
    "Other runs on the same people, tuning included. Each adds its own epsilon and delta.",
    "What is true of patients in general. The model is meant to learn that.",
    "Each site's name, declared size and labels; when it answers; and whether it crashes.",
    "The data on which the base model was trained.",
]
_UNPROTECTED = {
    "none": "This run was trained without privacy.",
    "weight-noise": "This run has no formal guarantee: noise was added to its weights with no clipping or accounting.",
}


def guarantee_section(summary: Summary, title: str = "The guarantee", warning: str = "") -> Section:
    sites = {name: site.privacy for name, site in summary.sites.items()}
    if weak := next((each.mechanism for each in sites.values() if each.epsilon is None), None):
        kept = "Nothing. Treat the adapter, and all that the sites sent, as being as sensitive as the records."
        return Section(title, [("What is protected", kept)], warning=f"{_UNPROTECTED[weak]} {warning}".strip())

    protected = (
        "Whether any one unit is in a site's training data, and all that its rows say. A unit is the set of rows that "
        "share a value in the column named below, such as one patient's notes."
    )
    if any(each.unit == "row" for each in sites.values()):
        protected += " Where the unit is a row, someone with several rows is protected less."
    whom = "The server and whoever runs it, the other sites, and anyone who gets the adapter, whatever else they know."
    strength = "Each site added noise to its own training. With or without any one unit"
    if noise := summary.server_noise:
        whom = "The other sites, and anyone who gets the adapter, whatever else they know. Not from the server."
        strength = "The server clipped each site's update, and added noise. With or without any one unit"
        warning = f"{summary.trust} {warning}".strip()
        if noise.settings.level == "site":
            protected = "All of one site's training data at once, and so each of its patients. Not that it took part."
            strength = "The server clipped each site's update, and added noise. Whatever one site's data holds"
    if summary.simulated:
        whom += " This run was a simulation: whoever ran it held every site's files."
    strength += (
        ", the chance of any result differs by at most the factor below, plus delta. Smaller is stronger. This is a "
        "proved bound, not an estimate."
    )
    facts: list[tuple[str, str | list[str]]] = [
        ("What is protected", protected),
        ("From whom", whom),
        ("How strongly", strength),
        ("Not covered", [*summary.caveats, *shared_lines(summary.shared_records), *_NEVER_COVERED]),
    ]
    header = ["Site", "Unit", "Epsilon", "Delta", "Factor", "Budget used"]
    rows = [[name, *_bound(each)] for name, each in sites.items()]
    return Section(title, facts, tables=[Table("", header, rows)], warning=warning)


def _bound(privacy: Guarantee) -> list[str]:
    assert privacy.epsilon is not None
    assert privacy.delta is not None
    factor = f"{math.ceil(100 * math.exp(privacy.epsilon)) / 100:,.2f}" if privacy.epsilon < 14 else "over a million"
    return [privacy.unit, shown(privacy.epsilon), shown(privacy.delta), factor, number(privacy.budget_used, ".0%")]
