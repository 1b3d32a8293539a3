"""What every mechanism must answer. No answer has a default, so mypy reports one that is missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from silotune.privacy.plan import Plan, StepPlan
from silotune.privacy.schedule import Schedule
from silotune.schema.messages import Account
from silotune.schema.run import Guarantee
from silotune.schema.settings import MechanismName, Privacy
from silotune.schema.spec import JobSpec

Tensors = dict[str, np.ndarray]

RELEASE = "release"
"""The one tensor of a round in stages: the noisy sum, in points of the grid."""


@dataclass(frozen=True)
class Releases:
    """The Gaussian releases that a job plans at one site, to which its noise is calibrated."""

    sample_rate: float
    per_round: int


@dataclass(frozen=True)
class Explanation:
    """A guarantee in plain words. The approval, the summary, the report and the model card all quote these."""

    protected: str
    from_whom: str
    method: str
    """How the protection comes about, and how strong it is."""
    trust: str | None
    """Who must be trusted, for a reader of the finished run. None where nothing is protected."""
    trusted_at_site: str
    """The same, for the privacy officer who is asked to approve the job."""
    warning: str
    """What a reader must not miss, if anything."""
    several_sites: str
    """What holds for someone with records at several sites."""


class SumRound(Protocol):
    """A round that releases one sum. A mechanism reaches the site's budget and data only through this."""

    def charge(self) -> Plan | None:
        """Pay for the round, or for as much of it as is left. None if nothing is left."""

    def clipped_total(self, plan: Plan) -> torch.Tensor:
        """The sum of the units' clipped vectors, over a fresh sample."""

    def trained_here(self) -> torch.Tensor:
        """True at each coordinate of that sum but those of labels that the site does not supervise."""


class SiteRound(SumRound, Protocol):
    """Any round of training at a site."""

    spec: JobSpec
    epsilon: float | None
    noise_factor: float

    def record_unbounded(self) -> None:
        """Note in the ledger that the round has no guarantee."""

    def plain_plan(self) -> StepPlan:
        """The job's local steps, with no clipping and no noise."""

    def train(self, plan: StepPlan, *, sampled_by: Plan | None = None, cached: bool = True) -> Tensors:
        """The change in the weights after the plan's steps, on all the units or on one sample of them."""

    def with_noise(self, update: Tensors, deviation: float) -> Tensors:
        """Add Gaussian noise of this deviation, times each tensor's noise scale."""

    def on_wire(self, update: Tensors | None) -> Tensors:
        """The tensors that are sent, in the job's type. None gives zeros."""


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    name: MechanismName
    needs_epsilon: bool
    accounted: bool
    """It has a proved bound, and so charges a budget."""
    trusts_server: bool
    """The site sends its update without noise, and the server adds it."""
    shares_noise: bool
    """The site adds only a share of the noise, so its vector may exist only under the masks of one secure sum."""
    clips_units: bool
    """The site clips each unit's gradient."""
    isolates_rows: bool
    """The bound rests on no row's arithmetic depending on another row."""
    resends_replies: bool
    """The same request again gets the stored reply, at no charge."""
    repeats_sums: bool
    """A round's secure sum may be tried again with another cohort."""
    noisy_scores: bool
    """Scores may leave with noise, within the job's budget."""
    approves_automatically: bool
    """A policy's `approve_up_to` applies to it."""
    releases: Callable[[JobSpec, int], Releases | None]
    """For a site of this declared size. None where nothing is accounted."""
    honest_sites: Callable[[Privacy, int], int]
    """How many sites of a cohort of this size are counted on for the noise."""
    site_round: Callable[[SiteRound], tuple[int, Tensors] | None]
    """The steps taken and the tensors to send, or None if the budget is spent."""
    site_sum: Callable[[SumRound], tuple[int, Tensors]] | None
    """The same for a round that releases one noisy sum. None where the mechanism has no such round."""
    guarantee: Callable[[Privacy, str, float | None, Account | None], Guarantee]
    """Given the unit, the site's epsilon in the job, and its account."""
    explain: Callable[[Guarantee], Explanation]
    meaning: Callable[[Guarantee, str], str]
    """What the figures mean to someone who is no specialist, given the name of the unit. Empty without a bound."""
    at_several_sites: Callable[[Sequence[Schedule], float], tuple[float, float] | None]
    """The epsilon and delta of someone who is one unit at each of the sites with these schedules, at a noise floor."""
