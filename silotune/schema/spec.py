"""The part of a job that every site is sent. It holds no path to anyone's data."""

import hashlib
import json
from typing import Any, Literal, Self, get_args

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from silotune.errors import nearest
from silotune.schema.base import Count, Epsilon, Name, Strict, Value, added, one_line
from silotune.schema.calibration import Calibrating
from silotune.schema.label_words import LabelWords
from silotune.schema.metrics import Scoring
from silotune.schema.settings import FROZEN_A, Defences, Lora, Privacy, Server, Stage, Stages, Strategy, Training
from silotune.schema.staging import BY_RULE, MOST_STAGED_ROWS
from silotune.schema.tasks import TaskName, Traits, outputs_of, traits_of

SHORT = 24
"""Digits of a job's digest that are shown, and that name it."""

Claim = Literal["purpose", "requester", "reference"]
CLAIMS: dict[Claim, str] = {"purpose": "Purpose", "requester": "Requester", "reference": "Ethics reference"}

_DEFAULT_BATCH_SHARE, _AFTER_THE_HEAD, _DEFAULT_BATCH_LIMIT = 0.2, 0.1, 512


class Recipe(Strict):
    """What to train, and how: the keys that a job file and the message to the sites have in common."""

    format: Literal[1] = Field(1, description="The version of this format.")
    model: str = Field(min_length=1, description="The Hugging Face id or folder of the base model.")
    task: TaskName = Field("classification", description="What the model learns to do.")
    labels: list[Value] = Field(
        [], description="The classes, in order. They are public, and are never read from the data."
    )
    range: list[float] | None = added(
        None,
        "For a regression, the least and greatest value. They are public, and are never read from the data.",
        min_length=2,
        max_length=2,
    )
    dataset: Name = Field("default", description="The name of the data set in each site's file.")
    rounds: Count = Field(
        10, description="The number of rounds. A job in stages takes 41 by default, or 20 with `stages.fit_a`."
    )
    seed: int = Field(
        0, ge=0, lt=2**32, description="The seed of everything except the noise and the sampling of private training."
    )
    label_words: LabelWords | None = added(None)
    privacy: Privacy = Privacy()
    lora: Lora = Lora()
    training: Training = Training()
    stages: Stages | None = added(None)
    defences: Defences = Defences()
    server: Server = Server()
    evaluation: Scoring = Scoring()
    calibration: Calibrating = added(Calibrating())

    @property
    def traits(self) -> Traits:
        return traits_of(self.task)

    @property
    def outputs(self) -> list[str]:
        """The name of each row of the head."""
        return outputs_of(self.task, self.labels)

    @property
    def cuts_texts(self) -> bool:
        """Whether part of a long text goes unread."""
        return self.training.keep != "all" and not self.traits.per_token

    @property
    def is_yes_or_no(self) -> bool:
        """Whether there is a positive label, or each label is one."""
        return self.traits.independent or (self.traits.exclusive and len(self.labels) == 2)

    def recipe(self) -> "Recipe":
        """Without the keys of a subclass."""
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})

    def batch_size(self, size: int) -> int:
        """Expected units a step, at a site of this declared size."""
        share = self.training.batch_share
        default = _AFTER_THE_HEAD if self.stages and (self.outputs or self.stages.fit_a) else _DEFAULT_BATCH_SHARE
        by_share = round(share * size) if share else min(round(default * size), _DEFAULT_BATCH_LIMIT)
        return min(self.training.batch_size or max(1, by_share), size)

    def has_own_optimizer(self, stage: Stage) -> bool:
        """Whether a stage's steps follow from the job's keys, and not from the noise."""
        training, rate = self.training, "head_learning_rate" if stage == "head" else "learning_rate"
        named = training.model_fields_set & {rate, "optimizer", "momentum", "schedule"}
        has_no_rule = self.traits.generates and not (self.stages and self.stages.fit_a)
        return bool(named or training.weight_decay or training.warmup or has_no_rule)

    def under(self, strategy: Strategy) -> dict[str, Any]:
        """The keys of `JobSpec` that follow from the strategy. With steps by rule, training A as well gains nothing."""
        projects = self.stages is not None and strategy == "fedpower"
        by_rule = self.stages is not None and not self.has_own_optimizer("adapters") and self.privacy.scales.a == 1
        return {"trains_a": projects or not (by_rule or strategy in FROZEN_A), "projects": projects}

    @model_serializer(mode="wrap")
    def _leaving_rules_unset(self, handler: SerializerFunctionWrapHandler) -> Any:
        dumped = handler(self)
        for table, keys in BY_RULE.items() if self.stages else ():
            for key in keys - getattr(self, table).model_fields_set:
                dumped.get(table, {}).pop(key, None)
        return dumped

    @model_validator(mode="after")
    def _fits_its_stages(self) -> Self:
        privacy, server, training, defences = self.privacy, self.server, self.training, self.defences
        if privacy.mechanism == "shared-noise":
            if not (self.stages and server.secure_sum and privacy.dishonest_sites):
                raise ValueError("`shared-noise` needs the secure sum, to hide each share. Remove `server.secure_sum`.")
        elif privacy.dishonest_sites and privacy.mechanism != "none":
            raise ValueError('`privacy.dishonest_sites` is for mechanism = "shared-noise". Set that, or remove it.')
        if not self.stages:
            return self
        if privacy.mechanism not in ("dp-sgd", "shared-noise"):
            raise ValueError(f"[stages] is for `dp-sgd` and `shared-noise`, and not `{privacy.mechanism}`. Remove it.")
        at_the_site = {
            "training.local_steps": training.local_steps != 1,
            "training.proximal_mu": training.proximal_mu,
            "defences.gradient_clip": defences.gradient_clip,
            "defences.weight_noise": defences.weight_noise,
            "server.wire_dtype": server.wire_dtype != "float32",
            "server.fraction": server.fraction < 1,
        }
        if key := next((key for key, is_set in at_the_site.items() if is_set), None):
            raise ValueError(
                f"in stages, as under `shared-noise`, every site sends one noisy sum in each round, and takes no step "
                f"of its own. Remove `{key}`."
            )
        if privacy.max_rows_per_unit > MOST_STAGED_ROWS:
            raise ValueError(
                f"in stages a unit has at most {MOST_STAGED_ROWS} rows. Lower `privacy.max_rows_per_unit`."
            )
        share = self.stages.adapter_share
        if share is not None and self.traits.generates:
            raise ValueError(
                "a generation job has no head, so all goes to the adapters. Remove `stages.adapter_share`."
            )
        if share and (training.mode == "head" or self.rounds < 3):
            raise ValueError('adapters need mode = "lora" and at least 3 rounds. Remove `stages.adapter_share`.')
        if self.stages.calibration_share and not (self.traits.classifies and self.rounds >= 4):
            raise ValueError(
                "only a classifier with at least 4 rounds is calibrated. Remove `stages.calibration_share`."
            )
        return self

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        if self.training.mode == "full" and self.privacy.mechanism != "none":
            raise ValueError('mode = "full" is a baseline that cannot clip each unit. Set mechanism = "none".')
        if self.defences.neftune and self.training.mode == "head":
            raise ValueError('mode = "head" reads fixed features, which NEFTune cannot reach. Remove `neftune`.')
        if self.defences.goldfish and not self.traits.generates:
            raise ValueError(f"{self.task} has no loss on tokens to leave out. Remove `defences.goldfish`.")
        return self

    @model_validator(mode="after")
    def _fits_the_task(self) -> Self:
        traits = self.traits
        if not traits.least_labels and (self.labels or self.training.class_weights):
            raise ValueError(f"a {self.task} job has no classes. Remove `labels` and `training.class_weights`.")
        if traits.numeric and not (self.range and 1e-9 <= self.range[1] - self.range[0] <= 1e9):
            raise ValueError(f"{self.task} needs a public `range` from a least to a greater value, such as [0, 5].")
        if self.range and not traits.numeric:
            raise ValueError(f'{self.task} has no `range`. Remove it, or set task = "regression".')
        if self.calibration.has_target and not self.is_yes_or_no:
            raise ValueError("a threshold needs two labels, or a multi-label task. Remove it from [calibration].")
        if traits.generates:
            if self.training.mode == "head":
                raise ValueError('a generation job has no head to train. Remove `training.mode = "head"`.')
            if self.training.keep == "all":
                raise ValueError('generation cannot pool the windows of a text. Remove keep = "all".')
            return self
        if wanted := self.evaluation.wanted():
            raise ValueError(
                f"{self.task} generates no answers, so it has no {wanted[0]}. Remove it from [evaluation]."
            )
        if len(self.labels) < (least := traits.least_labels):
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

    @model_validator(mode="after")
    def _fits_its_label_words(self) -> Self:
        if not self.label_words:
            return self
        if not self.traits.exclusive:
            raise ValueError(f"label words choose one label for each text, and {self.task} does not. Remove them.")
        if self.training.mode == "full":
            raise ValueError('label words keep the model\'s own weights fixed. Set mode = "lora" or "head".')
        if self.training.keep == "all":
            raise ValueError('label words read one prompt for each text. Remove them, or keep = "all".')
        self.label_words.check_labels(self.labels)
        return self


class Proposal(Recipe):
    """A recipe, with what the operator says of it. The sites show these words as claims, since none can check them."""

    purpose: str | None = added(None, "Why the job is asked for, for each site's privacy officer.", max_length=1000)
    requester: str | None = added(None, "Who asks for it, and how to reach them.", max_length=200)
    reference: str | None = added(None, "The reference of its ethics approval.", max_length=200)

    @property
    def claims(self) -> dict[Claim, str]:
        """Those that are given, each as one line of printable text."""
        return {key: text for key in get_args(Claim) if (text := one_line(getattr(self, key) or ""))}


class JobSpec(Proposal):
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
    projects: bool = added(False)
    """PowerDP for each unit: in the adapters' stage, a unit's gradient is projected on a basis from each side."""
    statistics: bool = added(False)
    """Nothing is trained: the one round releases the noisy counts of `silotune stats`."""
    earlier_adapter: bool = added(False)
    """The operator says that training begins from an earlier adapter."""

    @model_validator(mode="after")
    def _has_every_round_in_stages(self) -> Self:
        if self.stages and self.site_rounds != self.rounds:
            raise ValueError("in stages, every site takes part in every round.")
        if self.statistics and not (self.stages and self.rounds == 1):
            raise ValueError("statistics take one round, in stages.")
        return self

    @property
    def digest(self) -> str:
        """What a site approves. It changes with any value, and not with the order of a table's keys."""
        return hashlib.sha256(json.dumps(self.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()

    def continues(self, began: "JobSpec") -> bool:
        """Whether a run that began as that job may go on as this one. Version 0.1 did not send `earlier_adapter`."""
        return began.digest in (self.digest, self.model_copy(update={"earlier_adapter": False}).digest)
