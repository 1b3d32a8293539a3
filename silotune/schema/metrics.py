"""The metrics, what a job asks to have measured, and the scores that result."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from silotune.schema.base import Count, Positive, Strict, Value

ClassMetric = Literal["macro_f1", "accuracy", "auroc"]
AnswerMetric = Literal["rouge_l", "bertscore", "label_accuracy", "toxicity", "safe_rate"]
"""Those for which answers must be generated."""
Metric = Literal[ClassMetric, "loss", AnswerMetric]

METRICS: tuple[Metric, ...] = get_args(Metric)
ANSWER_METRICS: tuple[AnswerMetric, ...] = get_args(AnswerMetric)
TITLES: dict[str, str] = {
    "macro_f1": "macro-F1",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "loss": "loss",
    "rouge_l": "ROUGE-L",
    "bertscore": "BERTScore",
    "label_accuracy": "label accuracy",
    "toxicity": "mean toxicity",
    "safe_rate": "safe rate",
}
MAX_GROUPS = 50


def signed(value: float, metric: str) -> float:
    """So that higher is better."""
    return -value if metric in ("loss", "toxicity") else value


def main_metric(task: str) -> Metric:
    return "loss" if task == "generation" else "macro_f1"


def metrics_of(task: str) -> tuple[Metric, ...]:
    return ("loss", *ANSWER_METRICS) if task == "generation" else (*get_args(ClassMetric), "loss")


class Scoring(Strict):
    """Loss and the classification metrics are always measured. These keys add metrics of generated answers."""

    metrics: list[AnswerMetric] = Field([], description="Measured before training and on the finished adapter.")
    each_round: list[AnswerMetric] = Field([], description="Measured after every evaluated round as well.")
    answers: Count = Field(200, description="Most answers to generate from one file, spread over its units.")
    max_new_tokens: Count = Field(256, description="Longest generated answer.")
    answer_labels: list[Annotated[Value, Field(min_length=1, max_length=200)]] = Field(
        ["yes", "no"], min_length=2, max_length=1000, description="An answer states the first of these that it holds."
    )
    bertscore_model: str = Field("FacebookAI/roberta-large", description="Id of the encoder behind BERTScore.")
    bertscore_layer: Count | None = Field(None, description="Its layer; the one that `bert-score` lists if unset.")
    toxicity_model: str = Field(
        "detoxify", description="`detoxify`, `detoxify:VARIANT`, or the id of a classifier or of an entailment model."
    )
    toxicity_label: str = Field(
        "toxic", max_length=200, description="The classifier's class, or the end of the hypothesis `This text is ...`."
    )
    safe_below: float = Field(0.5, gt=0, le=1, description="An answer is safe if its toxicity is below this.")
    budget_share: float = Field(
        0.1, gt=0, le=0.9, description="Share of the job's budget that goes on scores, at sites that add noise to them."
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
    intervals: dict[Metric, Annotated[tuple[float, float], Field(strict=False)]] = {}
    """95%, from resampling units."""

    def measured(self) -> dict[Metric, float]:
        return {metric: value for metric in METRICS if (value := getattr(self, metric)) is not None}


class Scores(Figures):
    majority_accuracy: float | None = None
    """What always answering the commonest class would score."""
    majority_macro_f1: float | None = None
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
