"""The `[calibration]` table, and the calibration.json that comes of it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from silotune.schema.base import Positive, Strict

Probability = Annotated[float, Field(ge=0, le=1)]


class Calibrating(Strict):
    """Makes the probabilities of a classifier match how often it is right, and chooses where it says yes."""

    enabled: bool = Field(True, description="Calibrate on the validation file or, in stages, on one noisy release.")
    sensitivity: float | None = Field(
        None, gt=0, lt=1, description="Choose the threshold that finds this share of the true cases."
    )
    ppv: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Choose the lowest threshold at which this share of the flagged cases are true ones.",
    )

    @property
    def has_target(self) -> bool:
        return bool(self.sensitivity or self.ppv)

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if self.sensitivity and self.ppv:
            raise ValueError("one threshold cannot be chosen for both `sensitivity` and `ppv`. Keep one.")
        if self.has_target and not self.enabled:
            raise ValueError("a threshold is chosen as part of the calibration. Remove `enabled = false`.")
        return self


class Calibration(Strict):
    """calibration.json, in an adapter folder."""

    format: Literal[1] = 1
    source: Literal["validation", "release", "own"]
    """The public validation file, a noisy release on the training units, or a file of whoever recalibrated."""
    scale: list[Positive] = []
    shift: list[float] = []
    """Each logit is multiplied by its scale, and then shifted. Both are empty where the head's weights hold them."""
    thresholds: dict[str, Probability] = {}
    """The probability from which a label is given, where one was chosen."""
    target: Calibrating = Calibrating()
    auroc: Probability | None = None
    """Of the rows that were calibrated on, as their histogram gives it."""

    def without_thresholds(self) -> "Calibration":
        """For a comparison with models that have none."""
        return self.model_copy(update={"thresholds": {}})

    def misfit(self, labels: list[str]) -> str | None:
        if len(self.scale) not in (0, len(labels)) or len(self.shift) != len(self.scale):
            return "the calibration is for another number of labels"
        return "the calibration has a threshold for another label" if self.thresholds.keys() - {*labels} else None
