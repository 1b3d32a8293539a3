"""The top of a report: how good the model is, how private, and what to look into."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from silotune.privacy.mechanisms import mechanism_named, weakest_meaning
from silotune.report.findings import audit_alarms
from silotune.report.page import Section
from silotune.report.tables import title
from silotune.schema.audit import Audit
from silotune.schema.metrics import Metric, Scores, signed
from silotune.schema.run import Summary
from silotune.schema.spec import CLAIMS, Claim
from silotune.schema.study import MEAN, Comparison
from silotune.schema.tasks import traits_of

Lead = Literal["clear", "unclear", "none"]

_BY_CHANCE, _LISTED = 0.55, 6
_ALONE = {"alone": "alone, with the same privacy", "alone-non-private": "alone, with no privacy"}
_JOINING = {
    "better": "Joining is better than",
    "worse": "Joining is worse than",
    "within the interval": "Joining cannot be told apart from",
    "no interval": "There are too few records to compare joining with",
}


def run_answer(summary: Summary, audit: Audit | None) -> Section:
    facts = [
        *_heading(summary.date, summary.claims),
        ("How good it is", _quality(summary)),
        ("The guarantee", _guarantee(summary)),
        ("To look into", _to_look_into(summary, audit)),
    ]
    return Section("In short", facts, lead=_verdict(summary), warning=_warning(summary))


def comparison_answer(comparison: Comparison, summary: Summary | None, warning: str) -> Section:
    """`summary` is that of the job's first run, if the job is one of the arms."""
    facts = _heading(comparison.date, comparison.claims)
    if summary is None:
        return Section("In short", facts, lead="The job itself is not among the arms.", warning=warning)
    joining, lost = _joining(comparison)
    facts += [
        ("How good it is", f"In the job's first run: {_lower(_quality(summary))}"),
        ("Beside training alone", joining or "That was not compared. Add `alone` to `compare.arms`."),
        ("One run's guarantee", _guarantee(summary)),
        ("To look into", lost + _to_look_into(summary, comparison.audits.get("job"))),
    ]
    return Section("In short", facts, lead=_verdict(summary), warning=f"{_warning(summary)} {warning}".strip())


def warnings(summary: Summary) -> list[str]:
    """About the result, and not about its privacy."""
    lines = list(summary.cut)
    if idle := _idle(summary):
        lines.append(f"At {_some(idle)}, the model does no better than {_baseline(summary)}.")
    if "calibration" in summary.stages and summary.status == "completed" and not summary.calibration:
        lines.append("Too few units had one of the answers, so the probabilities could not be calibrated.")
    return lines


def _heading(date: str | None, claims: Mapping[Claim, str]) -> list[tuple[str, str | list[str]]]:
    given: dict[Claim, str] = {"purpose": "The job states none.", **claims}
    return [("Date", date or "It was not recorded."), *((CLAIMS[key], text) for key, text in given.items())]


def _verdict(summary: Summary) -> str:
    compared, idle, baseline = _compared(summary), _idle(summary), _baseline(summary)
    if summary.status != "completed":
        quality = "The run has not finished"
    elif not _scores(summary):
        quality = "The model has not been scored"
    elif not compared:
        quality = "The model is trained"
    elif idle:
        quality = f"The model does no better than {baseline}" + f" at {_some(idle)}" * (len(idle) < len(compared))
    elif unclear := [name for name, lead in compared.items() if lead == "unclear"]:
        where = f" at {_some(unclear)}" * (len(unclear) < len(compared))
        quality = f"There is too little evidence that the model does better than {baseline}{where}"
    else:
        quality = f"By {title(traits_of(summary.task).metrics[0])}, the model does better than {baseline}"
    guarantees = [site.privacy for site in summary.sites.values()]
    if not guarantees:
        return f"{quality}."
    if any(each.epsilon is None for each in guarantees):
        return f"{quality}. It has no privacy guarantee."
    conditional = summary.server_noise or summary.batched or any(each.dishonest_sites for each in guarantees)
    proved = f"This run has a proved privacy guarantee{', on a condition' if conditional else ''}"
    if summary.earlier:
        proved += ", which does not cover the earlier adapter that it began from"
    return f"{quality}. {proved}."


def _baseline(summary: Summary) -> str:
    traits = traits_of(summary.task)
    if traits.generates:
        return "it did before training"
    return f"always giving the {'middle value' if traits.numeric else 'commonest answer'}"


def _quality(summary: Summary) -> str:
    at_sites = {name: site for name, site in summary.sites.items() if site.metrics}
    scores = [site.metrics for site in at_sites.values() if site.metrics] or list(_scores(summary).values())
    if not scores:
        return "No site released scores, and the job has no validation file. A site can score the model itself."

    def mean(key: str, among: Sequence[Scores | None] = scores) -> float | None:
        values = [getattr(each, key, None) for each in among]
        return None if not values or None in values else fmean(value or 0.0 for value in values)

    if (accuracy := mean("accuracy")) is not None:
        said = f"it gives the right answer {accuracy:.0%} of the time"
        if (commonest := mean("majority_accuracy")) is not None:
            said += f", against {commonest:.0%} for always giving the commonest answer"
        if (f1 := mean("macro_f1")) is not None and (commonest := mean("majority_macro_f1")) is not None:
            said += f". Counting rare and common answers alike (macro-F1), it scores {f1:.2f} against {commonest:.2f}"
    elif (error := mean("mae")) is not None:
        said = f"its answers are off by {error:.3g} on average"
        if (commonest := mean("majority_mae")) is not None:
            said += f", against {commonest:.3g} for always giving the middle value"
    elif (recall := mean("recall")) is not None:
        said = f"it finds {recall:.0%} of the entities exactly, and {mean('precision') or 0:.0%} of its finds are right"
    elif (loss := mean("loss")) is not None:
        said = f"its loss, which is lower the better it predicts the true text, is {loss:.3f}"
        if (before := mean("loss", [site.initial_metrics for site in at_sites.values()])) is not None:
            said += f", against {before:.3f} before training"
    else:
        said = "it has the scores given below"
    where = "the public validation file"
    if at_sites:
        where = "held-out records" + (f", averaged over {len(at_sites):,} sites" if len(at_sites) > 1 else "")
    noisy = " The sites added noise to these scores." if any(each.noise for each in scores) else ""
    return f"On {where}, {said}.{noisy}"


def _joining(comparison: Comparison) -> tuple[list[str], list[str]]:
    """A sentence for each way of training alone, and one for the sites at which it did better."""
    metric, lines, lost = comparison.metric, [], []
    joined = comparison.arms["job"].figures[MEAN].get(metric)
    for name, how in _ALONE.items():
        arm = comparison.arms.get(name)
        if arm and joined and (alone := arm.figures[MEAN].get(metric)) and alone.job_is:
            figures = f"{title(metric)} {joined.value:.3f} against {alone.value:.3f}"
            lines.append(f"{_JOINING[alone.job_is]} training {how}: {figures}.")
            by_site = {site: found.get(metric) for site, found in arm.figures.items() if site != MEAN}
            if worse := [site for site, figure in by_site.items() if figure and figure.job_is == "worse"]:
                lost.append(f"At {_some(worse)}, joining is worse than training {how}.")
    return lines, lost


def _guarantee(summary: Summary) -> str:
    guarantees = {name: site.privacy for name, site in summary.sites.items()}
    if not guarantees:
        return "No site has taken the job yet."
    weakest = max(guarantees.values(), key=lambda each: each.epsilon or 0)
    if weakest.epsilon is None:
        return "There is none. Treat the model as being as sensitive as the records."
    alike = len({each.statement for each in guarantees.values()}) == 1
    bound = "This run's bound is" if alike else "The weakest of the sites' bounds for this run is"
    return f"{bound} {weakest.statement}. {weakest_meaning(guarantees)}"


def _warning(summary: Summary) -> str:
    return next((mechanism_named(s.privacy.mechanism).explain(s.privacy).warning for s in summary.sites.values()), "")


def _to_look_into(summary: Summary, audit: Audit | None) -> list[str]:
    lines = [] if summary.status == "completed" else [f"The run is marked {summary.status}. {summary.error or ''}"]
    lines += [f"The run stopped early, because {summary.stopped_early}."] if summary.stopped_early else []
    lines += warnings(summary)
    if summary.undelivered:
        lines.append(f"The model has not reached {_some(summary.undelivered)}.")
    if audit is None:
        lines.append("This report has no audit. `silotune audit` measures what the model gives away.")
    elif audit.verdict in ("failed", "inconclusive"):
        lines.append(f"The audit's gate is {audit.verdict}. {' '.join(audit.reasons)}")
    lines += audit_alarms(audit) if audit else []
    return lines or ["Nothing stands out."]


def _scores(summary: Summary) -> dict[str, Scores]:
    scores = {name: site.metrics for name, site in summary.sites.items() if site.metrics}
    return scores | ({"the validation file": summary.validation} if summary.validation else {})


def _compared(summary: Summary) -> dict[str, Lead]:
    """Wherever there is a baseline, how the model stands to it."""
    generates = traits_of(summary.task).generates
    before = {name: site.initial_metrics for name, site in summary.sites.items() if generates}
    return {name: lead for name, scores in _scores(summary).items() if (lead := _lead(scores, before.get(name)))}


def _idle(summary: Summary) -> list[str]:
    return [name for name, lead in _compared(summary).items() if lead == "none"]


def _lead(scores: Scores, before: Scores | None) -> Lead | None:
    """Guessing at random has a higher macro-F1 than the commonest answer, so accuracy counts too. But for a rare
    outcome that is hard to beat, and there a model may still be far better than chance."""
    metric: Metric
    if scores.macro_f1 is not None and scores.majority_macro_f1 is not None:
        if (
            scores.accuracy is not None
            and scores.accuracy <= (scores.majority_accuracy or 0)
            and scores.macro_f1 <= _BY_CHANCE
        ):
            return "none"
        metric, value, baseline = "macro_f1", scores.macro_f1, scores.majority_macro_f1
    elif scores.mae is not None and scores.majority_mae is not None:
        metric, value, baseline = "mae", scores.mae, scores.majority_mae
    elif before and before.loss is not None and scores.loss is not None:
        metric, value, baseline = "loss", scores.loss, before.loss
    else:
        return "none" if scores.f1 == 0 else None
    if (lead := signed(value - baseline, metric)) <= 1e-9:
        return "none"
    # The loss before and after is on the same rows, so its own interval says nothing of the difference.
    low, high = scores.intervals.get(metric, (value, value)) if metric != "loss" else (value, value)
    noise = (scores.noise or 0) * (1 if metric == "macro_f1" else 4 * baseline)
    return "unclear" if low <= baseline <= high or lead < 2 * noise else "clear"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
