"""What an audit is asked to do, and audit.json. It holds numbers, and never a record's text."""

from typing import Annotated, Literal

from pydantic import Field

from silotune.schema.base import Count, Strict

Part = Literal["memorization", "membership", "epsilon"]
Attack = Literal["loss", "calibrated", "shadow"]
Group = Literal["repeated", "once", "held out", "base model"]
Verdict = Literal["passed", "failed", "inconclusive", "no thresholds"]


class Canaries(Strict):
    """Made-up notes that are planted among a site's training records, in generation jobs."""

    count: int = Field(50, gt=0, le=100_000, description="The number of notes to plant. The same number is held out.")
    repeated: float = Field(0.3, ge=0, le=1, description="The share of the notes that are planted several times.")
    repeats: int = Field(10, ge=2, le=1000, description="How many times each of those is planted.")
    words: int = Field(100, ge=20, le=10_000, description="The fewest words in a note. A word takes about 1.7 tokens.")
    seed: int = Field(
        0, ge=0, lt=2**63, description="The seed of the notes. A site must choose its own, and keep it secret."
    )


class Auditing(Strict):
    """Read by `silotune audit`, and by `compare --audit`."""

    parts: list[Part] | None = Field(
        None, min_length=1, description="The audits to run. If unset, all that apply are run."
    )
    prefixes: list[Count] = Field(
        [10, 50, 100, 200, 500], min_length=1, description="The lengths of the prompts to try, in tokens."
    )
    continuation: int = Field(50, ge=4, description="The number of tokens to decode after each prompt.")
    records: int | None = Field(
        None,
        ge=0,
        description="How many of a site's own records to probe. If unset, it is 100, except that it is 0 where there "
        "are canaries and no `max_leak`.",
    )
    bertscore_model: str | None = Field(None, description="Also give BERTScore, with this encoder.")
    units: Count = Field(2000, description="Attack at most this many members at a site, and as many non-members.")
    shadows: int = Field(
        4, ge=0, le=256, multiple_of=2, description="The number of shadow models. Each costs about half a run."
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="The seed that chooses the units to attack, and those that each shadow model trains on.",
    )
    max_auc: float | None = Field(
        None, gt=0.5, lt=1, description="Fail unless every membership attack is shown to have an AUC below this."
    )
    max_leak: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Fail unless fewer than this share of canaries give up a secret, and of records are recited.",
    )


class Rate(Strict):
    """A share, with Clopper and Pearson's 95% interval."""

    value: float
    low: float
    high: float
    of: int


class Leak(Strict):
    """One group of passages, at one length of prompt."""

    group: Group
    prefix: int
    exact: Rate
    """The whole continuation is right."""
    bleu: Rate | None = None
    """Its BLEU over words is above 0.75."""
    bertscore: float | None = None
    any_secret: Rate | None = None
    """Canaries that give up at least one secret field, when prompted with the true text before it."""
    secrets: float | None = None
    """The share of all such fields."""
    secret_loss: float | None = None
    boilerplate: float | None = None
    """The share of the other tokens that are predicted, given the true text before each."""
    by_site: dict[str, Rate] = {}
    """What the gate reads: `any_secret` for canaries, and `bleu` for records."""


class Stage(Strict):
    """A model's leaks beside its use: means over the sites, on held-out records."""

    round: int
    loss: float | None
    label_accuracy: float | None
    canaries: list[Leak] = []
    records: list[Leak] = []


class Memorization(Strict):
    base: Stage
    final: Stage
    rounds: list[Stage] = []
    """At the longest prefix, for a job with `keep_rounds`."""


class Inference(Strict):
    """One membership attack. Thresholds are chosen on half of the units, and the rates measured on the other half."""

    auc: float
    auc_low: float
    auc_high: float
    accuracy: Rate
    tpr_at_1_percent: Rate
    fpr_reached: Rate
    roc: list[Annotated[tuple[float, float], Field(strict=False)]]


class EpsilonBound(Strict):
    sites: list[str]
    claimed: float
    delta: float
    lower: float
    """At 95% confidence."""
    control: float
    """The same audit with a tenth of the noise. Where this is below the claim, the audit has little power."""
    canaries: int
    guesses: int
    right: int


class SiteMembership(Strict):
    members: int
    attacks: dict[Attack, Inference]
    blind: Inference | None


class Audit(Strict):
    format: Literal[1] = 1
    settings: Auditing
    model: str
    weights_sha256: str = ""
    """Of the adapter's file of tensors."""
    sites: list[str] = []
    memorization: Memorization | None = None
    membership: dict[Attack, Inference] = {}
    members: int = 0
    """Units in each of the two groups."""
    blind: Inference | None = None
    """The loss attack on models that saw neither group. It finds something only if the groups differ in kind."""
    membership_by_site: dict[str, SiteMembership] = {}
    """Those with units enough. A mean over the sites could hide one that leaks."""
    epsilon: list[EpsilonBound] = []
    notes: list[str] = []
    verdict: Verdict = "no thresholds"
    reasons: list[str] = []
