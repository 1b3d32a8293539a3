"""The tables and the page of `silotune stats`."""

from collections.abc import Mapping

from silotune.data.advice import toml_value
from silotune.report import charts
from silotune.report.page import Section, page
from silotune.report.tables import MOST_LABELS, Table
from silotune.schema.stats import TOTAL, Noisy, Stats

EXPLAINED = (
    "The counts are of protected units, and one with several rows is divided between them. They hold noise, so they "
    "can be negative. Each true count lies within its margin 95 times in 100."
)
_MOST_SITES = 8


def stats_tables(stats: Stats) -> list[Table]:
    """With many sites or labels, stats.json has the rest."""
    shown = {name: each for name, each in stats.counts.items() if name == TOTAL or 2 < len(stats.counts) <= _MOST_SITES}
    usable = [
        [name, _count(each.usable), _count(each.unusable), _share(each.usable_share)]
        for name, each in stats.counts.items()
    ]
    labels = [[label, *(_count(each.labels.get(label)) for each in shown.values())] for label in _commonest(stats)]
    lengths = [[band, *(_count(each.lengths[band]) for each in shown.values())] for band in stats.counts[TOTAL].lengths]
    return [
        Table("Usable rows", ["Site", "Usable", "Unusable", "Usable share"], usable),
        Table("Labels", ["Label", *shown], labels),
        Table("Lengths", ["Tokens", *shown], lengths),
    ]


def suggestions(stats: Stats) -> list[str]:
    return [f"{key} = {toml_value(value)}" for key, value in stats.suggested.items()]


def stats_report(stats: Stats) -> str:
    total = stats.counts[TOTAL]
    facts: list[tuple[str, str | list[str]]] = [
        ("Guarantee", [f"{name}: {statement}" for name, statement in stats.guarantees.items()]),
        *([("In plain words", stats.meaning)] if stats.meaning else []),
        ("How to read it", EXPLAINED),
        ("Suggested", suggestions(stats) or "The counts give no reason to change the job."),
        *([("To look into", stats.notes)] if stats.notes else []),
    ]
    drawn = [
        charts.bars(title, counts)
        for title, counts in {"Labels at all sites": _commonest(stats), "Tokens in a text": total.lengths}.items()
        if counts
    ]
    sections = [Section("Summary", facts, drawn), Section("Counts", tables=stats_tables(stats))]
    return page("The sites' data, before training", f"Private statistics of the job {stats.job[:24]}", sections)


def _commonest(stats: Stats) -> Mapping[str, Noisy]:
    labels = stats.counts[TOTAL].labels
    kept = {*sorted(labels, key=lambda label: -labels[label].value)[:MOST_LABELS]}
    return {label: count for label, count in labels.items() if label in kept}


def _count(count: Noisy | None) -> str:
    return f"{round(count.value):,} +/- {count.high - count.value:,.0f}" if count else ""


def _share(share: Noisy | None) -> str:
    return f"{share.value:.0%} ({share.low:.0%} to {share.high:.0%})" if share else "hidden by the noise"
