"""What a run folder and an adapter folder hold."""

from typing import Literal

from silotune.schema.base import Strict, added
from silotune.schema.calibration import Calibration
from silotune.schema.columns import Columns
from silotune.schema.messages import Enrolled, Event
from silotune.schema.metrics import Metric, Scores, Spread
from silotune.schema.settings import MechanismName, PowerDP, Stage
from silotune.schema.spec import Claim, Recipe

Status = Literal["running", "completed", "interrupted", "failed"]


class SharedRecords(Strict):
    """Records that several simulated sites hold. Each site's budget is spent on them."""

    sites: list[str]
    count: int
    epsilon: float | None
    delta: float | None
    dishonest_sites: int | None = added(None)


class EarlierRun(Strict):
    """A run from whose adapter a later one started."""

    run: str | None
    spent: dict[str, str]
    """Each site's guarantee, in words. Empty where the adapter does not say."""


class Manifest(Strict):
    """run.json: written once, when the run is created."""

    format: Literal[1] = 1
    run: str
    sites: list[str]
    simulated: bool
    data_digests: dict[str, str] = {}
    shared_records: list[SharedRecords] = []
    cut: list[str] = added([])
    """How much of the simulated sites' text is not read."""
    earlier: list[EarlierRun] = added([])


class SiteRound(Strict):
    steps: int = 0
    dropped: str | None = None
    """Why the site's update was not used."""
    retired: bool = False
    budget_used: float | None = None
    metrics: Scores | None = None
    bytes_down: int = 0
    bytes_up: int = 0


class Round(Strict):
    """A line of metrics.jsonl."""

    format: Literal[1] = 1
    round: int
    seconds: float
    server_seconds: float | None = None
    """The part of those that the server took to check and combine the updates."""
    noise_factor: float
    """The share of the planned noise in this round. Feedback lowers it from the next round on."""
    validation: Scores | None
    sites: dict[str, SiteRound]


class StrategyState(Strict):
    noise_factor: float = 1.0
    server_steps: int = 0
    retired: list[str] = []
    members: dict[str, Enrolled] = {}
    """What real sites last said of themselves, so that a run can resume while one of them is away."""
    adapter_share: float | None = added(None)
    calibration: Calibration | None = added(None)


class Progress(Strict):
    """The header of a checkpoint."""

    format: Literal[1] = 1
    initial: dict[str, Scores] = {}
    """The sites' scores before training, where the starting model has any to give."""
    history: list[Round] = []
    best_round: int | None = None
    strategy: StrategyState = StrategyState()


class Guarantee(Strict):
    mechanism: MechanismName
    unit: str
    budget: float | None = None
    epsilon: float | None = None
    """The proved bound, which is the budget however little of it was used. None where there is no guarantee."""
    delta: float | None = None
    order: int | None = None
    budget_used: float | None = None
    events: list[Event] = []
    statement: str
    dishonest_sites: int | None = added(None)
    """Under shared noise, `epsilon` holds only if no more than this many other sites are dishonest."""
    epsilon_if_all_collude: float | None = added(None)


class StagePlan(Strict):
    rounds: int
    budget_share: float
    """Of what the scores leave."""


class ServerNoise(Strict):
    """What a trusted server adds in each round of PowerDP."""

    settings: PowerDP
    sites: int
    noise_multiplier: float
    sensitivities: list[float]
    deviations: list[float]
    """Of each coordinate, in each of a round's releases."""
    signal_norm: float
    """The bound on what the noise is added to: the clipping norm, or under `output` that of the factors."""
    noise_norm: float
    """The norm of the first release's noise, over as many numbers as the adapter has."""
    events: list[Event] = []
    """From the server's own ledger."""


class SiteSummary(Strict):
    size: int
    size_declared: bool
    """False where a simulation used the true number of units, which the guarantee then takes to be public."""
    labels: list[str]
    steps: int
    retired_in_round: int | None
    bytes_down: int
    bytes_up: int
    metrics: Scores | None
    initial_metrics: Scores | None
    privacy: Guarantee


class Summary(Strict):
    """summary.json."""

    format: Literal[1] = 1
    status: Status
    error: str | None = None
    waiting: str | None = None
    """What a running job is waiting for, before its first round."""
    model: str
    task: str
    simulated: bool
    rounds: int = 0
    """Rounds that finished."""
    stopped_early: str | None = None
    best_round: int | None = None
    seconds: float = 0.0
    validation: Scores | None = None
    sites: dict[str, SiteSummary] = {}
    fairness: dict[Metric, Spread] = {}
    group_fairness: dict[Metric, Spread] = {}
    scorers: dict[str, str] = {}
    shared_records: list[SharedRecords] = []
    trust: str | None = None
    """Who must be trusted for the guarantee to hold."""
    server_noise: ServerNoise | None = None
    caveats: list[str] = []
    """What the guarantee does not cover in this run."""
    versions: dict[str, str] = {}
    backbone: str | None = None
    """The digest of the base model at the real sites."""
    undelivered: list[str] = []
    """Real sites that have not received the final adapter. Resuming the run sends it again."""
    stages: dict[Stage, StagePlan] = added({})
    labels: list[str] = added([])
    calibration: Calibration | None = added(None)
    cut: list[str] = added([])
    """Where text is cut. These may hold counts from a simulation's files, so they stay out of the model card."""
    earlier: list[EarlierRun] = added([])
    batched: list[str] = added([])
    """The sites that trust the server not to craft its weights."""
    date: str | None = added(None)
    """The day, in UTC, on which the run last did any work."""
    claims: dict[Claim, str] = added({})


class SiteEvaluation(Strict):
    rows: int
    units: int
    answers: int
    metrics: Scores


class Evaluation(Strict):
    """evaluation.json: exact scores, made by someone who holds the files."""

    format: Literal[1] = 1
    sites: dict[str, SiteEvaluation]
    fairness: dict[Metric, Spread]
    group_fairness: dict[Metric, Spread]
    scorers: dict[str, str]
    labels: list[str] = added([])


class AdapterInfo(Strict):
    """silotune.json: what `predict` needs beside PEFT's own files."""

    format: Literal[1] = 1
    recipe: Recipe
    columns: Columns
    run: str | None = None
    """The run's id in the sites' ledgers."""
    spent: dict[str, str] = added({})
    """Each site's guarantee in that run, in words."""
    earlier: list[EarlierRun] = added([])
