"""What a comparison is asked to train, and what it finds."""

from typing import Literal

from pydantic import Field

from silotune.schema.audit import Audit
from silotune.schema.base import Epsilon, Name, Strict, added
from silotune.schema.metrics import Metric, Scores, Spread
from silotune.schema.settings import Strategy
from silotune.schema.spec import Claim

MEAN = "(mean)"
"""Stands for the mean over the sites. No site can have this name."""

Verdict = Literal["better", "worse", "within the interval", "no interval"]


class Compare(Strict):
    """Read by `silotune compare` only."""

    arms: list[Name] | None = Field(
        None, description="The arms to train. If unset, they are the usual ones and those in `set`."
    )
    ablations: bool = Field(False, description="Add `uniform-budget`, `static-noise` and `uniform-scales`.")
    strategies: list[Strategy] = Field([], description="Add an arm for each of these strategies.")
    epsilons: list[Epsilon] = Field(
        [], description="Add an arm for each of these budgets, which then applies at every site."
    )
    seeds: int = Field(
        1, ge=1, le=1000, description="How many times to train each arm. The split of the data stays the same."
    )
    metric: Metric | None = Field(
        None, description="The metric by which to compare the arms. It is the task's main metric if unset."
    )
    target: float | None = Field(
        None, description="Report how many rounds and bytes each arm needs to reach this mean score."
    )
    audit: bool = Field(False, description="Audit the first run of each arm that is one model, as `[audit]` says.")
    set: dict[Name, list[str]] = Field({}, description="Tune a built-in arm, or add one, as `{arm = [overrides]}`.")


class Estimate(Strict):
    """With a 95% interval, where there are units enough for one."""

    value: float
    low: float | None = None
    high: float | None = None


class Figure(Estimate):
    seeds: list[float]
    job_minus_this: Estimate | None = None
    job_is: Verdict | None = None


class Cost(Strict):
    rounds: float
    bytes: float
    """Of training, both ways, over all sites."""


class Arm(Strict):
    description: str
    guarantees: dict[str, str]
    figures: dict[str, dict[str, Figure]]
    """By site or `MEAN`, and then by metric. A single label's metric is `METRIC/LABEL`."""
    fairness: dict[Metric, Spread]
    gain_kept: dict[Metric, Estimate] = {}
    """The share that this arm keeps of what `non-private` gains over `base`, where that gain is clear."""
    curve: list[float | None] = []
    """The headline's mean over sites and seeds, after each round."""
    cost: Cost | None = None
    to_target: Cost | None = None
    """The mean over the seeds that reached it."""
    seeds_at_target: int = 0
    seconds: float = 0.0


class Comparison(Strict):
    """comparison.json."""

    format: Literal[1] = 1
    model: str
    task: str
    metric: Metric
    target: float | None
    seeds: int
    arms: dict[str, Arm]
    scorers: dict[str, str]
    audits: dict[str, Audit] = {}
    notes: list[str]
    versions: dict[str, str]
    date: str | None = added(None)
    claims: dict[Claim, str] = added({})


class Trial(Strict):
    """trial.json: the scores of one finished run of an arm."""

    format: Literal[1] = 1
    digest: str
    """Of the job and its data, so that a changed job is not mistaken for a finished one."""
    samples: dict[str, dict[str, list[float | None]]]
    """By site and metric: the score, and then the score on each resampling of the site's units."""


class OwnArm(Strict):
    metrics: Scores
    federated_minus_this: Estimate | None
    federated_is: Verdict | None


class OwnComparison(Strict):
    """What `silotune site evaluate` writes. The figures are exact, and stay at the site."""

    format: Literal[1] = 1
    site: str
    metric: Metric
    arms: dict[str, OwnArm]
    scorers: dict[str, str]
    at_threshold: Scores | None = added(None)
    """The joint model as `predict` uses it, if it has a threshold. The arms are compared without one."""
