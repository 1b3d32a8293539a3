"""What a privacy officer reads: each job's plan before deciding, and what each run spent afterwards."""

from typing import Literal

from silotune.schema.base import Strict
from silotune.schema.evidence import Action, Signature
from silotune.schema.spec import JobSpec

State = Literal["waiting", "approved", "used", "rejected"]
PENDING: tuple[State, ...] = ("waiting", "approved")
REFUSED, COST, WHY = "Now refused", "Cost", "Why so"
"""Headings of a plan."""


class Decision(Strict):
    line: int
    """Of the log."""
    at: str
    action: Action
    signature: Signature


class Rehearsal(Strict):
    """A job tried on the site's own data. The figures are exact, so it stays at the site."""

    rows: int = 0
    usable_rows: int = 0
    units: int = 0
    findings: dict[str, str] = {}
    """In words, by heading."""
    concerns: list[str] = []
    """Why the job would waste the budget."""
    details: list[str] = []
    """These alone may quote cells, so they are for the terminal, and are never stored."""


class Cost(Strict):
    """Shares of a population's lifetime budget."""

    lifetime_epsilon: float
    spent: float
    share: float
    """The most that one run can take."""
    conditions: list[str]
    """What the budget rests on, and what it leaves out."""


class JobRequest(Strict):
    format: Literal[1] = 1
    digest: str
    state: State
    asked: str
    plan: dict[str, str]
    """In words, by heading."""
    spec: JobSpec
    trial: Rehearsal | None = None
    """The job tried on the site's own data, where that was asked for."""
    concerns: list[str] = []
    """Why approving it needs a confirmation."""
    cost: Cost | None = None
    runs: list[str] = []
    decisions: list[Decision] = []

    def with_trial(self, trial: Rehearsal) -> "JobRequest":
        return self.model_copy(update={"trial": trial, "concerns": [*trial.concerns, *self.concerns]})


class RunCost(Strict):
    run: str
    job: str | None
    population: str
    began: str
    mechanisms: list[str]
    steps: int
    epsilon: float | None
    """The run's guarantee, which is its budget."""
    lifetime_share: float | None
    """None where no bound holds."""
    dishonest_sites: int | None = None
    """Under shared noise, the most dishonest sites that its epsilon allows for."""
    epsilon_if_all_collude: float | None = None


class Lifetime(Strict):
    unit: str
    epsilon: float | None
    """None where the site file sets no limit."""
    delta: float
    used: float
    void: bool
    """Something was released with no guarantee, so the budget bounds nothing."""
    conditions: list[str] = []
    """What the budget rests on, and what it leaves out."""


class Statement(Strict):
    format: Literal[1] = 1
    paused: bool
    populations: dict[str, Lifetime]
    runs: list[RunCost]
