"""Scores and comparisons as tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from silotune.io.logs import printable
from silotune.schema.metrics import CLINICAL_METRICS, METRICS, TITLES, Figures, Metric, Scores, Spread
from silotune.schema.study import MEAN, Comparison, Cost, Estimate

MOST_LABELS = 50
_USUAL = [metric for metric in METRICS if metric not in CLINICAL_METRICS]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def number(value: float | None, form: str = ".3f", missing: str = "-") -> str:
    return missing if value is None else format(value, form)


def ranged(estimate: Estimate | None, form: str = ".3f") -> str:
    if estimate is None or estimate.low is None or estimate.high is None:
        return number(estimate.value if estimate else None, form)
    return f"{estimate.value:{form}} [{estimate.low:{form}}, {estimate.high:{form}}]"


def title(key: str) -> str:
    """Of a metric, or of `METRIC/LABEL`."""
    metric, _, label = key.partition("/")
    return f"{TITLES[metric]} of {label}" if label else TITLES[metric]


def score_table(
    heading: str, scores: Mapping[str, Scores], scorers: Mapping[str, str], among: Sequence[Metric] = _USUAL
) -> Table:
    metrics = [metric for metric in among if any(metric in each.measured() for each in scores.values())]
    if not metrics:
        return Table(heading, [], [])

    def row(name: str, figures: Figures) -> list[str]:
        cells = {metric: Estimate(value=value) for metric, value in figures.measured().items()}
        for metric, (low, high) in figures.intervals.items():
            if metric in cells:
                cells[metric] = Estimate(value=cells[metric].value, low=low, high=high)
        # Labels and groups come from the sites, and must not steer a terminal.
        return [printable(name), *(ranged(cells[metric]) if metric in cells else "n/a" for metric in metrics)]

    rows, notes = [], []
    for name, each in scores.items():
        rows.append(row(name, each))
        rows += [row(f"  label {label}", figures) for label, figures in list((each.labels or {}).items())[:MOST_LABELS]]
        if len(each.labels or ()) > MOST_LABELS:
            notes.append(f"The first {MOST_LABELS} labels are shown, and the JSON has them all.")
        rows += [row(f"  group {group}", figures) for group, figures in (each.groups or {}).items()]
        if each.noise:
            notes.append(f"{name} adds noise to its scores, of about {each.noise:.2g} in a rate.")
    if any(each.intervals for each in scores.values()):
        notes.insert(0, "Brackets hold 95% intervals, from resampling units.")
    return Table(
        heading, ["Site", *map(title, metrics)], rows, " ".join([*dict.fromkeys(notes), scorer_note(scorers)]).strip()
    )


def scorer_note(scorers: Mapping[str, str]) -> str:
    return " ".join(f"The scorer for {title(metric)} is {model}." for metric, model in scorers.items())


def fairness_tables(sites: Mapping[Metric, Spread], groups: Mapping[Metric, Spread], count: int) -> list[Table]:
    """`count` is the number of sites with scores."""

    def table(over: str, spreads: Mapping[Metric, Spread]) -> Table:
        rows = [
            [
                title(metric),
                number(s.mean),
                number(s.worst),
                printable(s.worst_at),
                number(s.spread),
            ]
            for metric, s in spreads.items()
        ]
        note = "The spread is the best less the worst."
        return Table(f"Fairness across {over}", ["Metric", "Mean", "Worst", "At", "Spread"], rows, note)

    return [table(over, found) for over, found in (("sites", sites if count > 1 else {}), ("groups", groups)) if found]


def comparison_tables(comparison: Comparison) -> list[Table]:
    tables = [_joining(comparison), _means(comparison), _differences(comparison), _gains(comparison)]
    tables += [_by_site(comparison), _spreads(comparison), _costs(comparison)]
    return [table for table in tables if table.rows]


def _metrics(comparison: Comparison) -> list[Metric]:
    shown = dict.fromkeys([*_USUAL, comparison.metric])
    return [metric for metric in shown if any(metric in arm.figures[MEAN] for arm in comparison.arms.values())]


def _joining(comparison: Comparison) -> Table:
    answers = {"better": "yes", "worse": "no", None: "-"}
    job, metric, rows = comparison.arms.get("job"), comparison.metric, []
    for site, figures in job.figures.items() if job else ():
        for name in ("alone", "alone-non-private"):
            arm = comparison.arms.get(name)
            if arm and metric in figures and (alone := arm.figures.get(site, {}).get(metric)):
                cells = [number(figures[metric].value), number(alone.value), ranged(alone.job_minus_this, "+.3f")]
                rows.append([site, name, *cells, answers.get(alone.job_is, f"cannot tell: {alone.job_is}")])
    header = ["Site", "Against", "Joined", "Alone", "Difference", "Is joining better?"]
    return Table(f"Is joining worth it? ({title(metric)})", header, rows, _intervals(comparison))


def _intervals(comparison: Comparison) -> str:
    note = "Brackets hold 95% intervals, from resampling units"
    if comparison.seeds > 1:
        return f"{note} and from the scatter of {comparison.seeds} runs."
    return f"{note}. With one run of each arm, they leave out the luck of training: add seeds."


def _means(comparison: Comparison) -> Table:
    metrics, arms = _metrics(comparison), comparison.arms
    rows = [[name, *(ranged(arm.figures[MEAN].get(metric)) for metric in metrics)] for name, arm in arms.items()]
    note = f"{_intervals(comparison)} {scorer_note(comparison.scorers)}".strip()
    return Table("Mean over the sites", ["Arm", *map(title, metrics)], rows, note)


def _differences(comparison: Comparison) -> Table:
    rows = [
        [name, ranged(figure.job_minus_this, "+.3f"), figure.job_is or "-"]
        for name, arm in comparison.arms.items()
        if (figure := arm.figures[MEAN].get(comparison.metric)) and figure.job_minus_this
    ]
    return Table(f"The job less each arm ({title(comparison.metric)})", ["Arm", "Difference", "The job is"], rows)


def _gains(comparison: Comparison) -> Table:
    kept = {name: arm.gain_kept for name, arm in comparison.arms.items() if arm.gain_kept}
    metrics = [metric for metric in _metrics(comparison) if any(metric in each for each in kept.values())]
    rows = [[name, *(ranged(each.get(metric), ".0%") for metric in metrics)] for name, each in kept.items()]
    note = "A metric is left out where `non-private` is not clearly better than `base`."
    return Table("Share kept of the non-private gain over the base model", ["Arm", *map(title, metrics)], rows, note)


def _by_site(comparison: Comparison) -> Table:
    arms = comparison.arms
    cells = dict.fromkeys(
        (site, key)
        for arm in arms.values()
        for site, figures in arm.figures.items()
        for key in figures
        if site != MEAN and key.partition("/")[0] == comparison.metric
    )
    rows = [
        [
            f"  label {key.partition('/')[2]}" if "/" in key else site,
            *(number(found.value if (found := arm.figures.get(site, {}).get(key)) else None) for arm in arms.values()),
        ]
        for site, key in cells
    ]
    return Table(f"Each site ({title(comparison.metric)})", ["Site", *arms], rows)


def _spreads(comparison: Comparison) -> Table:
    metrics, headline = _metrics(comparison), comparison.metric
    rows = [
        [
            name,
            f"{number(worst.worst)} at {worst.worst_at}",
            *(number(found.spread if (found := arm.fairness.get(metric)) else None) for metric in metrics),
        ]
        for name, arm in comparison.arms.items()
        if len(arm.figures) > 2 and (worst := arm.fairness.get(headline))
    ]
    header = ["Arm", f"Worst {title(headline)}", *map(title, metrics)]
    return Table("Spread across the sites", header, rows, "The spread is the best site less the worst.")


def _costs(comparison: Comparison) -> Table:
    def cost(spent: Cost) -> str:
        return f"{spent.rounds:.3g} rounds, {decimal(round(spent.bytes))}"

    header, rows = ["Arm", "A run", "Seconds"], []
    if comparison.target is not None:
        header.append(f"To a mean {title(comparison.metric)} of {comparison.target:g}")
    for name, arm in comparison.arms.items():
        if arm.cost:
            missed = "not reached" if any(value is not None for value in arm.curve) else "not scored at every site"
            reached = cost(arm.to_target) if arm.to_target else missed
            if arm.to_target and comparison.seeds > 1:
                reached += f" ({arm.seeds_at_target} of {comparison.seeds} runs)"
            rows.append([name, cost(arm.cost), f"{arm.seconds:,.0f}", reached][: len(header)])
    return Table("Traffic and time", header, rows, "Traffic is that of training, both ways, over all sites.")
