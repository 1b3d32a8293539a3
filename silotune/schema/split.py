"""The job file of `silotune split train`."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from silotune.io.files import describe
from silotune.schema.base import Count, Strict, Value, added
from silotune.schema.columns import Columns
from silotune.schema.metrics import Scoring
from silotune.schema.settings import Compute, Lora, Norm, Privacy, Rate, Training
from silotune.schema.spec import Recipe
from silotune.schema.tasks import TaskName, Traits, traits_of

Mode = Literal[
    "mixguard", "hardened", "none", "naive-mixing", "activation-noise", "denoised", "gradient-noise", "client-only"
]

_MIXGUARD: dict[str, Any] = {"insertion": 0.1, "mixing": "signed", "calibration": True}
_PRESETS: dict[str, dict[str, Any]] = {
    "mixguard": _MIXGUARD | {"gradient_noise": 0.5},
    "hardened": _MIXGUARD | {"activation_noise": 4.0, "send_gradients": False},
    "naive-mixing": {"mixing": "naive"},
    "activation-noise": {"activation_noise": 1.0},
    "denoised": {"activation_noise": 1.0, "calibration": True},
    "gradient-noise": {"gradient_clip": 0.01, "gradient_noise": 1.0},
}


class Defence(Strict):
    """How the client protects what it sends. `mode` sets the other keys, and any key that you give overrides it.

    None of these defences has a formal guarantee.
    """

    mode: Mode = Field("mixguard", description="A named set of the keys below. `client-only` skips the trunk.")
    insertion: float = Field(0.0, ge=0, le=1, description="The chance that a secret token goes before each real one.")
    mixing: Literal["signed", "dense", "naive", "off"] = Field(
        "off", description="`signed` and `dense` send mixtures that the client can decode. `naive` sends one average."
    )
    sources: int = Field(3, ge=2, le=16, description="The number of texts in a mixture, including the private one.")
    support_weight: float = Field(
        0.25, ge=0.05, le=20, description="The weight of each support under `signed` mixing. The private text has 1."
    )
    blinding: float = Field(0.1, ge=0, le=0.45, description="How strongly `signed` mixing stirs the messages together.")
    calibration: bool = Field(False, description="Correct the trunk's decoded output with a small network.")
    calibration_tokens: int = Field(
        4096,
        ge=256,
        description="The public tokens that the calibrator is first fitted on. A refresh uses half as many.",
    )
    calibrate_every: Count = Field(50, description="The number of steps between refreshes of the calibrator.")
    gradient_noise: float = Field(
        0.0, ge=0, le=100, description="The noise on gradients, relative to their size or to `gradient_clip`."
    )
    gradient_clip: Norm | None = Field(None, description="The largest norm that a row's gradient may have when sent.")
    activation_noise: float = Field(
        0.0, ge=0, le=100, description="The noise on the hidden states before mixing, relative to their size."
    )
    decoys: float = Field(0.0, ge=0, le=100, description="The size of decoy gradients, relative to the real one.")
    send_gradients: bool = Field(True, description="If false, only the last layers and the head train.")

    @model_validator(mode="before")
    @classmethod
    def _from_the_mode(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _PRESETS.get(str(given.get("mode", cls.model_fields["mode"].default)), {}) | given

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if self.decoys and self.messages == 1:
            raise ValueError(
                'decoys hide the key of a mixture. Set `mixing` to "signed" or "dense", or remove `decoys`.'
            )
        if self.mixing == "dense" and self.sources < 3:
            raise ValueError("dense mixing of two texts would only swap them. Set `sources` to 3 or more.")
        if self.calibration and not self.uses_trunk:
            raise ValueError("`client-only` has no trunk to calibrate. Remove `calibration`.")
        return self

    @property
    def uses_trunk(self) -> bool:
        return self.mode != "client-only"

    @property
    def trains_trunk(self) -> bool:
        return self.uses_trunk and self.send_gradients

    @property
    def messages(self) -> int:
        """How many rows the server gets for each private one."""
        return self.sources if self.mixing in ("signed", "dense") else 1

    @property
    def needs_public_text(self) -> bool:
        return bool(self.insertion or self.mixing != "off" or self.calibration)


class SplitData(Columns):
    train: str = Field(description="The training file.")
    test: str | None = Field(None, description="A held-out file, scored through the server under the same defence.")
    public: str | None = Field(
        None, description="A plain text file with nobody's records, for mixing, calibration and attacks."
    )
    supports: str | None = added(
        None, "A plain text file that the server does not hold, to mix in instead of `public`."
    )
    max_train_units: Count | None = Field(None, description="Train on a seeded subset of this many units.")
    max_test_units: Count | None = Field(None, description="Evaluate on a seeded subset of this many units.")
    holdout: float | None = Field(None, gt=0, lt=1, description="Score on this share of `train`, instead of `test`.")

    @property
    def columns(self) -> Columns:
        return self.over(Columns())


class Cut(Strict):
    """Where the model is divided between the client and the server."""

    front: Count = Field(1, description="The number of first layers that the client keeps.")
    back: int = Field(1, ge=0, description="The number of last layers that the client keeps.")


class SplitTraining(Strict):
    mode: Literal["lora", "full"] = Field("lora", description="`full` trains every weight of the layers.")
    epochs: Count = Field(1, description="The number of passes over the training rows.")
    batch_size: Count = Field(16, description="The number of rows in a step.")
    micro_batch_size: Count = Field(8, description="The most rows in one exchange with the server.")
    learning_rate: Rate = Field(1e-3, description="The peak learning rate. Under `full` its default is 0.00005.")
    head_learning_rate: Rate = Field(1e-3, description="The peak learning rate of the classification head.")
    warmup: float = Field(0.1, ge=0, lt=1, description="The share of the run over which the learning rate rises.")
    max_length: int = Field(256, ge=8, description="The most tokens that one example may have.")
    keep: Literal["start", "end", "both"] = Field("start", description="Which part of a longer text is kept.")
    checkpoint_every: Count = Field(50, description="The number of steps between checkpoints.")

    @model_validator(mode="before")
    @classmethod
    def _gentler_when_full(cls, given: Any) -> Any:
        return {"learning_rate": 5e-5} | given if isinstance(given, dict) and given.get("mode") == "full" else given


class Remote(Strict):
    """How to reach the server. It may change when a run is resumed."""

    address: str | None = Field(None, description="The HOST:PORT of `silotune split serve`.")
    ca: str | None = Field(None, description="The PEM file of the server's certificate authority. It turns TLS on.")
    token_file: str | None = Field(None, description="The file that holds this client's token.")
    deadline: float = Field(300.0, gt=0, le=3000, description="How many seconds one call may take.")
    patience: float = Field(60.0, ge=0, description="How many seconds to keep trying a server that does not answer.")
    overlap: bool = Field(True, description="Work on the next micro-batch while the server has the last.")


class SplitJob(Strict):
    format: Literal[1] = Field(1, description="The version of this format.")
    model: str = Field(
        min_length=1, description="The Hugging Face id or folder of the causal model that the server runs."
    )
    task: TaskName = Field("classification", description="What the model learns to do.")
    labels: list[Value] = Field([], description="The classes, in order.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="The seed of the adapters, subsets and row order. No secret uses it."
    )
    data: SplitData
    cut: Cut = Cut()
    defence: Defence = Defence()
    lora: Lora = Lora()
    training: SplitTraining = SplitTraining()
    evaluation: Scoring = Scoring()
    server: Remote = Remote()
    compute: Compute = Compute()

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.traits.per_token or self.traits.numeric:
            raise ValueError(f"split learning cannot train {self.task}. Use `silotune run`, with `compute.stream`.")
        try:
            _ = self.recipe
        except ValidationError as error:
            raise ValueError(describe(error)) from None
        if self.defence.needs_public_text and not self.data.public:
            raise ValueError(
                f"the defence `{self.defence.mode}` draws on public text. Set `data.public` to a plain text file "
                "that holds nobody's records."
            )
        if self.compute.quantize != "none" or self.compute.checkpointing:
            raise ValueError("split learning has no `compute.quantize` or `compute.checkpointing`. Remove it.")
        if self.traits.generates and not self.cut.back and not self.defence.trains_trunk:
            raise ValueError("with no gradients sent and no last layers, nothing would train. Raise `cut.back`.")
        return self

    @property
    def traits(self) -> Traits:
        return traits_of(self.task)

    @property
    def recipe(self) -> Recipe:
        """As the rest of Silotune knows a job, for the adapter folder and the tools that read it."""
        return Recipe(
            model=self.model,
            task=self.task,
            labels=self.labels,
            seed=self.seed,
            privacy=Privacy(mechanism="none"),
            lora=self.lora,
            training=Training(**self.training.model_dump(include={"mode", "warmup", "max_length", "keep"})),
            evaluation=self.evaluation,
        )
