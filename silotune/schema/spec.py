"""The part of a job that every site is sent. It holds no path to anyone's data."""

import hashlib
import json
from typing import Literal, Self

from pydantic import Field, model_validator

from silotune.errors import nearest
from silotune.schema.base import Count, Epsilon, Name, Strict, Value
from silotune.schema.columns import Task
from silotune.schema.metrics import Scoring
from silotune.schema.settings import Defences, Lora, Privacy, Server, Training

SHORT = 24
"""Digits of a job's digest that are shown, and that name it."""

_DEFAULT_BATCH_SHARE, _DEFAULT_BATCH_LIMIT = 0.2, 512


class Recipe(Strict):
    """What to train, and how: the keys that a job file and the message to the sites have in common."""

    format: Literal[1] = Field(1, description="Version of this format.")
    model: str = Field(min_length=1, description="Hugging Face id, or a folder.")
    task: Task = Field("classification", description="What the model learns to do.")
    labels: list[Value] = Field([], description="The classes, in order. Public: never read from the data.")
    dataset: Name = Field("default", description="Name under which the sites hold the data.")
    rounds: Count = Field(10, description="Rounds of training.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds all but the noise and sampling of private training.")
    privacy: Privacy = Privacy()
    lora: Lora = Lora()
    training: Training = Training()
    defences: Defences = Defences()
    server: Server = Server()
    evaluation: Scoring = Scoring()

    def recipe(self) -> "Recipe":
        """Without the keys of a subclass."""
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})

    def batch_size(self, size: int) -> int:
        """Expected units a step, at a site of this declared size."""
        share = self.training.batch_share
        by_share = round(share * size) if share else min(round(_DEFAULT_BATCH_SHARE * size), _DEFAULT_BATCH_LIMIT)
        return min(self.training.batch_size or max(1, by_share), size)

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        if self.training.mode == "full" and self.privacy.mechanism != "none":
            raise ValueError('mode = "full" is a baseline that cannot clip each unit. Set mechanism = "none".')
        if self.defences.neftune and self.training.mode == "head":
            raise ValueError('mode = "head" reads fixed features, which NEFTune cannot reach. Remove `neftune`.')
        if self.defences.goldfish and self.task != "generation":
            raise ValueError(f"{self.task} has no loss on tokens to leave out. Remove `defences.goldfish`.")
        return self

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        if self.task == "generation":
            if self.labels or self.training.class_weights:
                raise ValueError("a generation job has no classes. Remove `labels` and `training.class_weights`.")
            if self.training.mode == "head":
                raise ValueError('a generation job has no head to train. Remove `training.mode = "head"`.')
            return self
        if wanted := self.evaluation.wanted():
            raise ValueError(
                f"{self.task} generates no answers, so it has no {wanted[0]}. Remove it from [evaluation]."
            )
        least = 2 if self.task == "classification" else 1
        if len(self.labels) < least:
            raise ValueError(f'{self.task} needs at least {least} `labels`, such as labels = ["no", "yes"].')
        folded = [label.strip().casefold() for label in self.labels]
        if "" in folded or len(set(folded)) < len(folded):
            raise ValueError("`labels` must differ from each other in more than case, and none may be empty.")
        for label in self.training.class_weights:
            if label not in self.labels:
                guess = nearest(label, self.labels)
                fix = f"Did you mean '{guess}'?" if guess else f"The labels are {self.labels}."
                raise ValueError(f"`training.class_weights` names '{label}', which is no label. {fix}")
        return self


class JobSpec(Recipe):
    budgets: dict[Name, Epsilon | None]
    """Each site that takes part, with its epsilon; None without privacy."""
    site_rounds: Count
    """The most rounds in which one site trains."""
    noise_floor: float = Field(ge=0.05, le=1)
    """The lowest share of the planned noise that feedback may ask for."""
    evaluations: Count = 1
    """The most times that a site is asked for scores."""
    trains_a: bool = True
    """False where the sites train, and send back, only LoRA's B and the head."""

    @property
    def digest(self) -> str:
        """What a site approves. It changes with any value, and not with the order of a table's keys."""
        return hashlib.sha256(json.dumps(self.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()
