"""A site's own comparison and its audit, as sentences for someone who is no specialist."""

from collections.abc import Iterable

from silotune.report.tables import Table, ranged, title
from silotune.schema.audit import Audit, Rate
from silotune.schema.metrics import Metric, Scores, signed
from silotune.schema.study import Estimate, OwnComparison

_ARMS = {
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
            lines.append(f"The joint model {_VERDICTS[verdict]} {_ARMS[name]}{figures}.")
    return lines + findings_in_use(result)


def findings_in_use(result: OwnComparison) -> list[str]:
    """How the joint model's threshold and risks hold on the site's own records."""
    lines, used, joint = [], result.at_threshold, result.arms["federated"].metrics
    mean = " These are means over the labels." if joint.labels else ""
    if used and used.sensitivity is not None:
        right = "" if used.ppv is None else f", and {_share(used, 'ppv')} of the records that it flags are true cases"
        lines.append(
            "That comparison leaves out the joint model's threshold. At the threshold, which predictions use, it finds "
            f"{_share(used, 'sensitivity')} of the true cases{right}.{mean}"
        )
    if joint.mean_risk is not None and joint.prevalence is not None:
        risk, rate = joint.mean_risk, joint.prevalence
        lines.append(f"The joint model's mean risk is {risk:.1%}, and the true rate here is {rate:.1%}.{mean}")
    return lines


def _share(scores: Scores, metric: Metric) -> str:
    said, interval = f"{scores.measured()[metric]:.0%}", scores.intervals.get(metric)
    return f"{said} (probably {interval[0]:.0%} to {interval[1]:.0%})" if interval else said


def lead_in_words(result: OwnComparison, name: str) -> str:
    arm = result.arms[name]
    if not arm.federated_is:
        return ""
    lead = ranged(arm.federated_minus_this, "+.3f")
    return f"The joint model {_VERDICTS[arm.federated_is]} {_ARMS[name]}: {title(result.metric)} {lead}."


def own_comparison_table(result: OwnComparison) -> Table:
    metric, rows = result.metric, []
    for name, arm in result.arms.items():
        value, (low, high) = arm.metrics.measured().get(metric), arm.metrics.intervals.get(metric, (None, None))
        score = ranged(None if value is None else Estimate(value=value, low=low, high=high))
        rows.append([_ARMS.get(name, "the joint model").capitalize(), score, ranged(arm.federated_minus_this, "+.3f")])
    better = "Higher" if signed(1, metric) > 0 else "Lower"
    note = f"{better} is better. Brackets hold the range in which the true value lies, with 95% confidence."
    if metric == "macro_f1":
        note = f"Macro-F1 runs from 0 to 1, and counts missed cases and false alarms for every label alike. {note}"
    return Table("", ["Model", title(metric), "The joint model minus this one"], rows, note)


def audit_alarms(audit: Audit) -> list[str]:
    """What an audit has found, whether or not it has thresholds."""
    lines = [
        f"THE NOISE IS BROKEN: a test shows that epsilon is at least {bound.lower:.2f}, and not {bound.claimed:g}."
        for bound in audit.epsilon
        if bound.lower > bound.claimed
    ]
    final = audit.memorization.final if audit.memorization else None
    if final and (share := _highest(leak.any_secret for leak in final.canaries if leak.group != "held out")):
        lines.append(f"The model gave up a secret from {share:.0%} of a group of planted test notes.")
    if final and (share := _highest(leak.bleu for leak in final.records if leak.group != "held out")):
        unseen = _highest(leak.bleu for leak in final.records if leak.group == "held out")
        if share > unseen:
            lines.append(
                f"Given their start, the model recited {share:.0%} of its training records, and {unseen:.0%} of others."
            )
    attacks = [
        *audit.membership.values(),
        *(a for site in audit.membership_by_site.values() for a in site.attacks.values()),
    ]
    if any(not attack.auc_low <= 0.5 <= attack.auc_high for attack in attacks):
        lines.append("An attack tells who took part more often than chance would.")
    return lines


def audit_findings(audit: Audit) -> list[str]:
    lines = audit_alarms(audit)
    if not lines:
        tried = audit.membership or (
            audit.memorization and (audit.memorization.final.canaries or audit.memorization.final.records)
        )
        lines = ["No attack found anything." if tried else "There were too few records to attack the model."]
    if audit.membership:
        # An attack that is reliably wrong tells as much as one that is reliably right.
        auc = max(max(attack.auc, 1 - attack.auc) for attack in audit.membership.values())
        lines.append(
            "Given the records of someone who took part and of someone who did not, the strongest attack picks the "
            f"right ones {auc:.0%} of the time. A coin gets 50%."
        )
    for bound in audit.epsilon:
        if bound.lower <= bound.claimed:
            weak = " But it is too weak to have noticed even a tenth of the noise." * (bound.control <= bound.claimed)
            lines.append(f"A test found no sign that the noise is less than epsilon {bound.claimed:g} needs.{weak}")
    return [*lines, *audit.notes, "An attack that finds nothing does not rule out a stronger one."]


def _highest(rates: Iterable[Rate | None]) -> float:
    return max((rate.value for rate in rates if rate), default=0.0)
