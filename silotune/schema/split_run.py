"""What a split run's folder holds, and the server's settings."""

from typing import Annotated, Literal

from pydantic import Field

from silotune.schema.base import Count, Name, Positive, Strict
from silotune.schema.metrics import Scores
from silotune.schema.run import Status
from silotune.schema.split import Cut, Defence

NO_GUARANTEE = (
    "Split learning has no formal guarantee, with MixGuard or without. In our tests a curious server recovered most "
    "of the text under every setting that trains well. Use only a server that you would trust with the text."
)

ATTACK_NAMES = ("sip", "sip_mixed", "tag", "lamp", "bisr", "span", "key", "sip_plain", "key_once")
CHECK_NAMES = ("span_any_b", "key_any_b", "given_key", "unrelated", "other_rows")
"""Scores that help to read those of the attacks, and that the run's own server could not get."""
_TOLD_THE_LENGTH = ("sip_plain", "key_once")


class Clients(Strict):
    """The file behind `silotune split serve --clients`."""

    format: Literal[1] = 1
    tokens: dict[Name, str] = Field(min_length=1, description="Each client's secret token.")


class Limits(Strict):
    sessions: Annotated[Count, Field(le=256)] = 4
    session_mb: Count = 4096
    idle_seconds: Positive = 900.0
    stored_runs: Count = 16
    """Unfinished runs of one client whose checkpoints are kept."""


class Traffic(Strict):
    bytes_up: int = 0
    bytes_down: int = 0
    call_seconds: float = 0.0
    server_seconds: float = 0.0
    """The part of `call_seconds` that the server spent computing, or waiting its turn to."""


class Calibration(Strict):
    """The distance from the true trunk output, relative to its spread, on public text that the fit did not see."""

    step: int
    before: float
    after: float


class SplitProgress(Strict):
    """The header of the client's checkpoint."""

    format: Literal[1] = 1
    step: int = 0
    server_digest: str = ""
    """Of the server's checkpoint of the same step."""
    losses: list[float] = []
    calibrations: list[Calibration] = []
    seconds: float = 0.0
    traffic: Traffic = Traffic()


class SplitSummary(Strict):
    """summary.json."""

    format: Literal[1] = 1
    kind: Literal["split"] = "split"
    status: Status
    error: str | None = None
    model: str
    task: str
    guarantee: str = NO_GUARANTEE
    defence: Defence
    cut: Cut
    rows: int
    steps: int
    progress: SplitProgress
    metrics: Scores | None = None
    """On the held-out rows, through the server and under the defence."""
    matthews: float | None = None


class RecordedStep(Strict):
    """The header of a transcript's file: what only the client knows of each row, to score the attacks by."""

    format: Literal[1] = 1
    places: list[list[int]]
    labels: list[int | None]


class LabelInference(Strict):
    accuracy: float
    majority: float
    """What always guessing the commonest label scores."""


class Attacks(Strict):
    """What each attack recovered from a split run. A score is None if the traffic gave it nothing to work on."""

    format: Literal[1] = 1
    guarantee: str = NO_GUARANTEE
    examples: int
    searched: int
    """How many of them TAG, LAMP and BiSR were run on."""
    rouge_l: dict[str, float | None]
    errors: dict[str, float]
    """The standard error of each score."""
    tokens: dict[str, float]
    """The share of the private tokens that each attack put in their right place."""
    unmixed: dict[str, float]
    """The share of examples whose hidden states an attack isolated, to a cosine above 0.99."""
    labels: LabelInference | None = None

    @property
    def strongest(self) -> tuple[str, float]:
        real = {name: score for name, score in self.rouge_l.items() if name not in (*CHECK_NAMES, *_TOLD_THE_LENGTH)}
        name = max(real, key=lambda name: real[name] or 0.0)
        return name, real[name] or 0.0
