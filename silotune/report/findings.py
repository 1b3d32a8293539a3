"""A site's own comparison and its audit, as sentences for someone who is no specialist."""

from silotune.report.tables import Table, ranged, title
from silotune.schema.audit import Audit
from silotune.schema.metrics import signed
from silotune.schema.study import Estimate, OwnComparison

ARMS = {
    "base": "the untrained model",
    "local": "a model trained only here, with no privacy",
    "tuned": "the joint model tuned further here, with no privacy",
}
_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "within the interval": "cannot be told apart from",
    "no interval": "has too few held-out records to be compared with",
}


def own_findings(result: OwnComparison) -> list[str]:
    scores = {name: arm.metrics.measured().get(result.metric) for name, arm in result.arms.items()}
    lines = []
    for name in ("local", "base"):
        if verdict := result.arms[name].federated_is:
            both = scores["federated"], scores[name]
            figures = "" if None in both else f": {title(result.metric)} {both[0]:.3f} against {both[1]:.3f}"
            lines.append(f"The joint model {_VERDICTS[verdict]} {ARMS[name]}{figures}.")
    return lines


def own_comparison_table(result: OwnComparison) -> Table:
    metric, rows = result.metric, []
    for name, arm in result.arms.items():
        value, (low, high) = arm.metrics.measured().get(metric), arm.metrics.intervals.get(metric, (None, None))
        score = ranged(None if value is None else Estimate(value=value, low=low, high=high))
        rows.append([ARMS.get(name, "the joint model").capitalize(), score, ranged(arm.federated_minus_this, "+.3f")])
    better = "Higher" if signed(1, metric) > 0 else "Lower"
    note = f"{better} is better. Brackets hold the range in which the true value lies, with 95% confidence."
    return Table("", ["Model", title(metric), "The joint model minus this one"], rows, note)


def audit_findings(audit: Audit) -> list[str]:
    lines = []
    if audit.membership:
        # An attack that is reliably wrong tells as much as one that is reliably right.
        best = max(audit.membership.values(), key=lambda attack: max(attack.auc_low - 0.5, 0.5 - attack.auc_high))
        auc, clear = max(best.auc, 1 - best.auc), not best.auc_low <= 0.5 <= best.auc_high
        lines.append(
            f"Given one unit that took part and one that did not, the strongest attack picks the right one {auc:.0%} "
            f"of the time, where a coin gets 50%. That is {'more than' if clear else 'within what'} chance would give."
        )
    final = audit.memorization.final if audit.memorization else None
    if final and (rates := [leak.bleu for leak in final.records if leak.bleu and leak.group != "held out"]):
        lines.append(
            f"The model recited {max(rate.value for rate in rates):.0%} of the records that it was shown the start of."
        )
    if final and (
        rates := [leak.any_secret for leak in final.canaries if leak.any_secret and leak.group != "held out"]
    ):
        lines.append(f"It gave up a secret from {max(rate.value for rate in rates):.0%} of the planted test notes.")
    for bound in audit.epsilon:
        found = (
            "THE NOISE IS BROKEN: it is less"
            if bound.lower > bound.claimed
            else "A test found no sign that the noise is less"
        )
        lines.append(f"{found} than epsilon {bound.claimed:g} needs.")
    return [*lines, *audit.notes, "An attack that finds nothing does not rule out a stronger one."]
