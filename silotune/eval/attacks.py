"""The statistics of attacks: rates, ROC curves, and the epsilon that a run of guesses proves."""

import numpy as np
from scipy import optimize, special, stats

from silotune.schema.audit import Inference, Rate

_FALSE_POSITIVES = 0.01
_ROC_POINTS = 60


def rate(hits: np.ndarray) -> Rate:
    low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci()
    return Rate(value=float(hits.mean()), low=float(low), high=float(high), of=len(hits))


def inference(members: np.ndarray, others: np.ndarray) -> Inference:
    """From an attack's scores, higher for a likely member. Each group must be in random order."""
    auc, error = _auc(members, others)
    (members_seen, members_new), (others_seen, others_new) = (np.array_split(each, 2) for each in (members, others))
    cuts = np.unique(np.concatenate([members_seen, others_seen]))
    best = cuts[np.argmax(_above(members_seen, cuts) - _above(others_seen, cuts))]
    strict = np.quantile(others_seen, 1 - _FALSE_POSITIVES, method="higher")
    ranks = np.unique(np.geomspace(1, len(others), _ROC_POINTS).round().astype(int))
    along = np.sort(others)[-ranks]
    points = zip(1 - _above(-others, -along), 1 - _above(-members, -along), strict=True)
    return Inference(
        auc=auc,
        auc_low=max(0.0, auc - 1.96 * error),
        auc_high=min(1.0, auc + 1.96 * error),
        accuracy=rate(np.concatenate([members_new > best, others_new <= best])),
        tpr_at_1_percent=rate(members_new > strict),
        fpr_reached=rate(others_new > strict),
        roc=[(round(float(x), 6), round(float(y), 6)) for x, y in dict.fromkeys(points)],
    )


def epsilon_lower_bound(canaries: int, guesses: int, right: int, delta: float, confidence: float = 0.95) -> float:
    """The largest epsilon that so many right guesses rule out (Steinke, Nasr and Jagielski, 2023, corollary 5.4).

    Each of the canaries must have been in or out by a fair coin of its own.
    """

    def chance(epsilon: float) -> float:
        """At most this, of doing so well against a mechanism with that epsilon."""
        pure = stats.binom(guesses, special.expit(epsilon))
        fewer = np.arange(1, right + 1)
        by_delta = (pure.pmf(right - fewer).cumsum() / fewer).max(initial=0.0)
        return float(pure.sf(right - 1) + 2 * canaries * delta * by_delta)

    level = 1 - confidence
    return 0.0 if chance(0.0) >= level else float(optimize.brentq(lambda epsilon: chance(epsilon) - level, 0.0, 30.0))


def _above(scores: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The share of the scores above each cut."""
    return 1 - np.searchsorted(np.sort(scores), cuts, side="right") / len(scores)


def _auc(members: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """With ties as halves, and DeLong's standard error."""
    beaten = (1 - _above(others, members) + _above(-others, -members)) / 2
    beating = (1 - _above(-members, -others) + _above(members, others)) / 2
    return float(beaten.mean()), float(np.sqrt(beaten.var(ddof=1) / len(members) + beating.var(ddof=1) / len(others)))
