"""All that passes between the server and a site, apart from the tensors.

The reply models are the allow-list: a field that is not here cannot leave a site.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from silotune import __version__
from silotune.schema.base import Count, Delta, Epsilon, Name, NonNegative, Positive, Share, Strict, added
from silotune.schema.calibration import Calibration
from silotune.schema.metrics import Scores
from silotune.schema.settings import Stage
from silotune.schema.spec import JobSpec

RosterKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$")]
"""An X25519 public key in base64, which has one spelling."""
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ONE_ATTEMPT = "attempt"
"""The rule of a refusal that ends a round's secure sum, and not the run."""
LABEL_USED = "label"
"""The rule of a refusal that a new attempt lifts."""


class Attempt(Strict):
    """One try at a round's secure sum."""

    number: Count
    cohort: dict[Name, RosterKey]


class Request(Strict):
    format: Literal[1] = 1
    release: str = __version__
    """The server's Silotune."""
    run: str = Field(pattern=r"^[0-9a-f]{32}$")
    """Stays the same when a run is resumed, unlike Flower's run id."""
    spec: JobSpec
    round: int = Field(0, ge=0)
    noise_factor: Share = 1.0
    """Utility feedback: the share of the planned noise to use."""
    final: bool = False
    """An evaluation with every metric of the job, and with intervals."""
    seeded_a: str | None = None
    """The digest of LoRA's A matrices, where they are not sent because the site can draw them from the job's seed."""
    simulated_site: str | None = None
    """Path of a generated site file. Only a node of Flower's simulation engine opens it."""
    backbone: Digest | None = None
    """The digest of the base model, as all the sites reported it."""
    witnessed: int = Field(0, ge=0)
    """The most charges that the server has ever seen in this site's ledger."""
    attempt: Attempt | None = None
    adapter_share: float | None = added(None, ge=0, le=1)
    """In stages: how the server has divided the budget. A site holds the run to it from its first charge."""
    calibration: Calibration | None = added(None)
    """Of the weights that are to be scored or kept."""

    @model_validator(mode="after")
    def _calibrates_its_labels(self) -> Self:
        if self.calibration and (reason := self.calibration.misfit(self.spec.labels)):
            raise ValueError(reason)
        return self


class Event(Strict):
    """`steps` releases of the Poisson-subsampled Gaussian mechanism."""

    sample_rate: Share
    noise_multiplier: Positive
    steps: Count
    dishonest_sites: Count | None = added(None)
    """Under shared noise, the multiplier holds only if no more than this many other sites are dishonest."""
    own_noise_multiplier: Positive | None = added(None)
    """Under shared noise, that of the site's own share, which holds whatever the others do."""

    def times(self, factor: float) -> "Event":
        """With its noise multiplied."""
        return Event(sample_rate=self.sample_rate, noise_multiplier=self.noise_multiplier * factor, steps=self.steps)

    def shared(self, honest: int, dishonest: int | None) -> "Event":
        """The same releases, where `honest` sites each add an equal share of the noise's variance."""
        own = {"dishonest_sites": dishonest, "own_noise_multiplier": self.noise_multiplier / honest**0.5}
        return self.model_copy(update=own) if honest > 1 else self

    @property
    def if_all_collude(self) -> "Event":
        noise = self.own_noise_multiplier or self.noise_multiplier
        return Event(sample_rate=self.sample_rate, noise_multiplier=noise, steps=self.steps)


class Account(Strict):
    """A job's standing in a site's ledger."""

    epsilon: Epsilon
    delta: Delta
    order: Count | None
    """Of the job's Rényi filter. None where its releases are accounted exactly."""
    sample_rate: Share
    noise_multiplier: Positive
    """As planned, before any feedback. Under PowerDP, the least that the site trusts the server to add."""
    score_noise: Positive | None = None
    """The noise multiplier of each evaluation, at a site that adds noise to its scores."""
    events: list[Event]
    budget_used: NonNegative
    lifetime_share: NonNegative
    """The share of the lifetime budget that the job takes if it runs as planned."""
    stages: dict[Stage, Event] = added({})
    """What each stage plans, in a job that has stages."""
    epsilon_if_all_collude: Positive | None = added(None)


class Enrolled(Strict):
    kind: Literal["enrolled"] = "enrolled"
    site: Name
    size: Count
    unit: str
    labels: list[str]
    """The rows of the head that this site supervises. In a classifier they are the job's labels."""
    batch_size: Count
    evaluates: bool
    batched: bool
    """The site lets rows share a pass, which trusts the server not to craft its weights."""
    account: Account | None
    backbone: Digest | None = None
    roster: dict[Name, RosterKey] = {}
    """Under a secure sum: the keys that the site has pinned for the job's sites."""
    min_cohort: Count | None = None


class Trained(Strict):
    """Comes with the site's update, unless `steps` is 0. In stages it always comes with a vector for the sum."""

    kind: Literal["trained"] = "trained"
    steps: int = Field(ge=0)
    retired: bool
    """The budget allows no further step."""
    account: Account | None


class Evaluated(Strict):
    kind: Literal["evaluated"] = "evaluated"
    scores: Scores
    account: Account | None = None
    """Where the scores were charged for."""


class Received(Strict):
    """The site has stored the final adapter."""

    kind: Literal["received"] = "received"


class Refused(Strict):
    kind: Literal["refused"] = "refused"
    site: Name | None
    rule: str
    reason: str


class Failed(Strict):
    """Carries nothing: the cause stays in the site's log."""

    kind: Literal["failed"] = "failed"


Answer = Enrolled | Trained | Evaluated | Received | Refused | Failed


class Reply(Strict):
    format: Literal[1] = 1
    answer: Annotated[Answer, Field(discriminator="kind")]
    charges: int = Field(0, ge=0, lt=2**62)
    """How many charges the site's ledger holds."""
