"""The metrics, what a job asks to have measured, and the scores that result."""

import math
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from silotune.schema.base import Count, Positive, Strict, Value, added

ClassMetric = Literal["macro_f1", "accuracy", "auroc"]
ClinicalMetric = Literal["sensitivity", "specificity", "ppv", "npv", "auprc", "calibration_error"]
"""Of the second of two labels. With more labels, the mean over them, but the calibration of the one that is given."""
SpanMetric = Literal["f1", "precision", "recall"]
ValueMetric = Literal["mae", "pearson"]
AnswerMetric = Literal["rouge_l", "bertscore", "label_accuracy", "toxicity", "safe_rate"]
"""Those for which answers must be generated."""
Metric = Literal[ClassMetric, SpanMetric, ValueMetric, "loss", AnswerMetric, ClinicalMetric]

METRICS: tuple[Metric, ...] = get_args(Metric)
ANSWER_METRICS: tuple[AnswerMetric, ...] = get_args(AnswerMetric)
CLINICAL_METRICS: tuple[ClinicalMetric, ...] = get_args(ClinicalMetric)
NOT_FROM_SUMS: tuple[Metric, ...] = ("auroc", "auprc", "calibration_error")
"""Noisy scores lack these."""
TITLES: dict[str, str] = {
    "macro_f1": "macro-F1",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "f1": "span F1",
    "precision": "precision",
    "recall": "recall",
    "mae": "mean absolute error",
    "pearson": "Pearson's r",
    "loss": "loss",
    "rouge_l": "ROUGE-L",
    "bertscore": "BERTScore",
    "label_accuracy": "label accuracy",
    "toxicity": "mean toxicity",
    "safe_rate": "safe rate",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auprc": "AUPRC",
    "calibration_error": "calibration error",
}
MAX_GROUPS, MAX_CONFUSED = 50, 12

NEW_TOKENS = 256
"""The most tokens of a generated answer, unless more or fewer are asked for."""


def signed(value: float, metric: str) -> float:
    """So that higher is better."""
    return -value if metric in ("loss", "toxicity", "mae", "calibration_error") else value


def limits(metric: str) -> tuple[float, float]:
    return -1.0 if metric == "pearson" else 0.0, math.inf if metric in ("loss", "mae") else 1.0


class Scoring(Strict):
    """Loss and the classification metrics are always measured. These keys add metrics of generated answers."""

    metrics: list[AnswerMetric] = Field(
        [], description="The metrics to measure before training and on the finished adapter."
    )
    each_round: list[AnswerMetric] = Field(
        [], description="The metrics to measure after every evaluated round as well."
    )
    answers: Count = Field(200, description="Generate at most this many answers from one file, spread over its units.")
    max_new_tokens: Count = Field(NEW_TOKENS, description="The most tokens that an answer may have.")
    answer_labels: list[Annotated[Value, Field(min_length=1, max_length=200)]] = Field(
        ["yes", "no"],
        min_length=2,
        max_length=1000,
        description="For `label_accuracy`, an answer's label is the first of these that appears in it.",
    )
    bertscore_model: str = Field(
        "FacebookAI/roberta-large", description="The id of the encoder that computes BERTScore."
    )
    bertscore_layer: Count | None = Field(
        None, description="The layer of that encoder to use. If unset, it is the one that `bert-score` recommends."
    )
    toxicity_model: str = Field(
        "detoxify", description="`detoxify`, `detoxify:VARIANT`, or the id of a classifier or of an entailment model."
    )
    toxicity_label: str = Field(
        "toxic", max_length=200, description="The classifier's class, or the end of the hypothesis `This text is ...`."
    )
    safe_below: float = Field(0.5, gt=0, le=1, description="An answer is safe if its toxicity is below this.")
    budget_share: float = Field(
        0.1,
        gt=0,
        le=0.9,
        description="The share of the job's budget that is spent on scores, at sites that add noise to them.",
    )

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        folded = {label.strip().casefold() for label in self.answer_labels}
        if "" in folded or len(folded) < len(self.answer_labels):
            raise ValueError("`answer_labels` must differ from each other in more than case, and none may be blank.")
        return self

    def wanted(self, final: bool = True) -> list[AnswerMetric]:
        """Mean toxicity and the safe rate come together, as either gives the other for nothing."""
        asked = {*self.each_round, *(self.metrics if final else ())}
        if asked & {"toxicity", "safe_rate"}:
            asked |= {"toxicity", "safe_rate"}
        return [metric for metric in ANSWER_METRICS if metric in asked]

    def scorers(self, final: bool = True) -> dict[str, str]:
        """The model behind each wanted metric that has one."""
        models = {"bertscore": self.bertscore_model, "toxicity": self.toxicity_model}
        return {metric: models[metric] for metric in self.wanted(final) if metric in models}

    def also(self, *metrics: Metric | None) -> "Scoring":
        """The same, with these measured in every round."""
        each_round = [metric for metric in ANSWER_METRICS if metric in (*self.each_round, *metrics)]
        return self.model_copy(update={"each_round": each_round})


Pair = Annotated[tuple[float, float], Field(strict=False)]


class Figures(Strict):
    """A metric is None where it was not asked for, or where the rows do not define it."""

    macro_f1: float | None = None
    accuracy: float | None = None
    auroc: float | None = None
    loss: float | None = None
    rouge_l: float | None = None
    bertscore: float | None = None
    label_accuracy: float | None = None
    toxicity: float | None = None
    safe_rate: float | None = None
    f1: float | None = added(None)
    precision: float | None = added(None)
    recall: float | None = added(None)
    mae: float | None = added(None)
    pearson: float | None = added(None)
    sensitivity: float | None = added(None)
    specificity: float | None = added(None)
    ppv: float | None = added(None)
    npv: float | None = added(None)
    auprc: float | None = added(None)
    calibration_error: float | None = added(None)
    intervals: dict[Metric, Pair] = {}
    """95%, from resampling units."""

    def measured(self) -> dict[Metric, float]:
        return {metric: value for metric in METRICS if (value := getattr(self, metric)) is not None}


class Curves(Strict):
    """A few points of each, over all the labels together."""

    roc: list[Pair] = Field(max_length=100)
    """False-positive rate and sensitivity."""
    precision_recall: list[Pair] = Field(max_length=100)
    """Sensitivity and PPV."""
    reliability: list[Pair] = Field(max_length=100)
    """The mean probability in a band, and how often it came true."""


class Confusion(Strict):
    """Rows, by their true class and then by the one that was given. Multi-label: no and yes, summed over the labels."""

    counts: list[Annotated[list[float], Field(max_length=MAX_CONFUSED)]] = Field(max_length=MAX_CONFUSED)
    intervals: list[Annotated[list[Pair], Field(max_length=MAX_CONFUSED)]] = Field([], max_length=MAX_CONFUSED)


class Scores(Figures):
    majority_accuracy: float | None = None
    """What always answering the commonest class would score."""
    majority_macro_f1: float | None = None
    majority_mae: float | None = added(None)
    """What always answering the median would score."""
    mean_risk: float | None = added(None)
    prevalence: float | None = added(None)
    """The mean probability of the positive label, and the share of rows that have it."""
    confusion: Confusion | None = added(None)
    curves: Curves | None = added(None)
    labels: dict[str, Figures] | None = None
    groups: dict[str, Figures] | None = Field(None, max_length=MAX_GROUPS)
    noise: Positive | None = None
    """Set where the scores come from noisy sums: the deviation of the noise in a rate, such as accuracy."""


class Spread(Strict):
    """One metric over sites, or over groups. Each counts alike, whatever its size."""

    mean: float
    worst: float
    worst_at: str
    spread: float
    """The best less the worst."""
