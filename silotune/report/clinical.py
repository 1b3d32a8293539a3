"""What a clinical committee asks of a classifier: its errors at the threshold, and whether its risks are true."""

from collections.abc import Mapping, Sequence

from silotune.io.logs import printable
from silotune.report import charts
from silotune.report.tables import Table, number, score_table
from silotune.schema.calibration import Calibration
from silotune.schema.metrics import CLINICAL_METRICS, Scores

_MOST_SITES = 12
_SOURCES = {
    "validation": "on the public validation file. Each row of that file is scored under a calibration made without it",
    "release": "on one noisy release from the training units, which is within the guarantee",
    "own": "on a file's exact labels, which no guarantee covers",
}


def calibration_lines(calibration: Calibration | None) -> list[str]:
    if calibration is None:
        return []
    lines = [f"The probabilities are calibrated {_SOURCES[calibration.source]}."]
    if calibration.auroc is not None and calibration.source == "release":
        lines.append(
            f"That release gives an AUROC of {calibration.auroc:.2f}, which is too favourable, since the model "
            "trained on those units."
        )
    return lines + threshold_lines(calibration)


def threshold_lines(calibration: Calibration) -> list[str]:
    target = calibration.target
    aim = f"a sensitivity of {target.sensitivity:g}" if target.sensitivity else f"a PPV of {target.ppv or 0:g}"
    chosen = [
        f"{printable(label)!r} at a risk of {least:.3g} or more" for label, least in calibration.thresholds.items()
    ]
    if chosen:
        more = f", and {len(chosen) - 5:,} more in calibration.json" if len(chosen) > 5 else ""
        return [f"For {aim}, the model gives the label {', '.join(chosen[:5])}{more}."]
    if target.has_target:
        return [f"No threshold could be shown to reach {aim}, so a label is given where it is likelier than not."]
    return []


def clinical_tables(scores: Mapping[str, Scores], labels: Sequence[str]) -> list[Table]:
    several = any(each.labels for each in scores.values())
    which = f"The positive label is {printable(labels[1])!r}." if len(labels) == 2 and not several else ""
    table = score_table("At the threshold", scores, {}, CLINICAL_METRICS)
    note = (
        f"{which or 'Each figure is a mean over the labels.'} The calibration error is over ten bands of probability."
    )
    risks = [
        [printable(name), number(each.mean_risk, ".4f"), number(each.prevalence, ".4f")]
        for name, each in scores.items()
        if each.mean_risk is not None
    ]
    return [
        Table(table.title, table.header, table.rows, note),
        Table("Risk and outcome", ["Site", "Mean risk", "True rate"], risks),
        *(_confusion(name, each, labels) for name, each in list(scores.items())[:_MOST_SITES]),
    ]


def clinical_charts(scores: Mapping[str, Scores]) -> list[charts.Chart]:
    drawn = {printable(name): each.curves for name, each in scores.items() if each.curves}
    if not drawn:
        return []
    roc, precision, reliability = (
        {name: getattr(each, key) for name, each in drawn.items()} for key in ("roc", "precision_recall", "reliability")
    )
    return [
        charts.curves("ROC", roc, "1 - specificity", "sensitivity", "The dashed line is guessing."),
        charts.curves("Precision and recall", precision, "sensitivity", "PPV"),
        charts.curves(
            "Reliability",
            reliability,
            "stated probability",
            "true rate",
            "A point on the dashed line means that the predicted risk was right.",
            dots=True,
        ),
    ]


def _confusion(name: str, scores: Scores, labels: Sequence[str]) -> Table:
    matrix = scores.confusion
    if matrix is None:
        return Table("", [], [])
    names = [printable(label) for label in labels] if not scores.labels and labels else ["no", "yes"]
    rows = []
    for true, (label, counts) in enumerate(zip(names, matrix.counts, strict=False)):
        ranges = next(iter(matrix.intervals[true : true + 1]), [])
        brackets = [f" [{low:,.0f}, {high:,.0f}]" for low, high in ranges] + [""] * len(names)
        rows.append([label, *(f"{count:,.0f}{more}" for count, more in zip(counts, brackets, strict=False))])
    note = "The counts hold noise, and each unit counts once." if scores.noise else ""
    return Table(f"Confusion matrix at {printable(name)}", ["Truly", *(f"said {each}" for each in names)], rows, note)
