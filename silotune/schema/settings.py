"""The tables of a job file that steer training."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from silotune.io.mistakes import DEVICE_PATTERN
from silotune.schema.base import Count, Delta, Epsilon, NonNegative, Positive, Share, Strict, added
from silotune.schema.metrics import Metric

MechanismName = Literal["dp-sgd", "shared-noise", "powerdp", "weight-noise", "none"]
Stage = Literal["centre", "head", "adapters", "calibration", "statistics"]
Strategy = Literal["domain-dp-fedavg", "fedavg", "fedpower", "ffa-lora", "fedsvd"]
ScorePolicy = Literal["none", "noisy", "releasable"]
Scale = Annotated[float, Field(ge=0.01, le=100)]
Rate = Annotated[float, Field(gt=0, le=1000)]
Norm = Annotated[float, Field(ge=1e-6, le=1e6)]

FROZEN_A: tuple[Strategy, ...] = ("ffa-lora", "fedsvd")


class Scales(Strict):
    """A tensor's noise scale is the product of the entries that apply to it."""

    depth: list[Scale] = Field([1.0], min_length=1, description="Equal bands of layers, from input to output.")
    a: Scale = Field(1.0, description="LoRA's A matrices.")
    b: Scale = Field(1.0, description="LoRA's B matrices.")
    head: Scale = Field(1.0, description="The classification head.")


class PowerDP(Strict):
    """Noise at a trusted server."""

    level: Literal["site", "unit"] = Field("site", description="Protect all of a site's data at once, or each unit.")
    noise: Literal["products", "paper", "input", "output"] = Field(
        "products", description="Where the noise goes. All but `products` are baselines."
    )
    clip_norm: Norm = Field(1.0, description="Bound on the norm of one site's change in a round.")
    sample_rate: Share | None = Field(None, description="For `unit`: chance that a round uses a unit; 0.1 if unset.")
    iterations: int = Field(1, ge=1, le=20, description="Subspace iterations. Under `products`, each adds noise.")
    factor_norm: Norm | None = Field(
        None, description="For `output`: bound on the factors' norm. The root of twice `clip_norm` if unset."
    )

    @property
    def rate(self) -> float:
        return 1.0 if self.level == "site" else self.sample_rate or 0.1


class Privacy(Strict):
    mechanism: MechanismName = Field(
        "dp-sgd",
        description="`shared-noise` trusts most other sites, and `powerdp` the server. `weight-noise` has no formal "
        "guarantee, and `none` no privacy.",
    )
    dishonest_sites: Count | None = added(
        None, "For `shared-noise`: the most other sites that may collude with the server; 1 if unset."
    )
    epsilon: Epsilon | None = Field(None, description="Budget of each site that has no `epsilon` or `domain`.")
    delta: Delta = Field(1e-5, description="The guarantee's delta.")
    clip_norm: Norm = Field(0.1, description="Bound on the norm of one unit's gradient.")
    max_rows_per_unit: Count = Field(8, description="Most rows of one unit that a step uses.")
    scales: Scales = Field(Scales(), description="Noise scales by layer and matrix.")
    powerdp: PowerDP = PowerDP()


class Lora(Strict):
    rank: int = Field(8, gt=0, le=1024, description="Rank of each adapter.")
    alpha: Positive | None = Field(None, description="Updates are scaled by alpha / rank. Twice the rank if unset.")
    target_modules: list[str] | None = Field(
        None, min_length=1, description="Ends of the names of the linear layers to adapt; all of them if unset."
    )
    layers: Count | None = Field(None, description="Adapt only this many layers, from the top; all if unset.")

    @property
    def scaling(self) -> float:
        return (self.alpha or 2.0 * self.rank) / self.rank


class Training(Strict):
    mode: Literal["lora", "head", "full"] = Field(
        "lora", description="`head` trains the classification head alone; `full` every weight, with no guarantee."
    )
    pooling: Literal["auto", "native"] = Field(
        "auto", description="`auto` classifies the mean of the tokens on BERT-style encoders; `native` never does."
    )
    optimizer: Literal["adam", "sgd"] = Field("adam", description="Optimizer at the sites; restarted every round.")
    learning_rate: Rate = Field(3e-3, description="Learning rate of the adapters. Under `full`, 0.0001 if unset.")
    head_learning_rate: Rate = Field(0.5, description="Learning rate of the classification head.")
    momentum: float = Field(0.0, ge=0, lt=1, description="SGD's momentum, or Adam's first beta.")
    weight_decay: NonNegative = Field(0.0, description="Decoupled weight decay, as in AdamW.")
    schedule: Literal["constant", "linear", "cosine"] = Field("linear", description="Decay over the whole run.")
    warmup: float = Field(0.0, ge=0, lt=1, description="Share of the run over which the rate rises.")
    batch_size: Count | None = Field(
        None,
        description="Expected units a step. If unset, a fifth of the site's size, or a tenth after a head's stage or "
        "with `stages.fit_a`, and at most 512.",
    )
    batch_share: Share | None = Field(
        None, description="The same as a share of the site's size, where `batch_size` is unset. Suits unequal sites."
    )
    local_steps: Count = Field(4, description="Steps that a site takes in a round.")
    proximal_mu: NonNegative = Field(0.0, description="FedProx: strength of the pull to the round's starting weights.")
    class_weights: dict[str, Scale] = Field({}, description="`{label = weight}`; other labels weigh 1.")
    max_length: int = Field(256, ge=8, description="Most tokens of one example.")
    keep: Literal["start", "end", "both", "all"] = Field(
        "start", description="Which part of a longer text is kept. `all` reads it in windows, as entities always do."
    )

    @model_validator(mode="before")
    @classmethod
    def _gentler_when_full(cls, given: Any) -> Any:
        return {"learning_rate": 1e-4} | given if isinstance(given, dict) and given.get("mode") == "full" else given


class Stages(Strict):
    """Training in stages: each round is one noisy sum, and the server holds the optimizer."""

    adapter_share: float | None = Field(
        None, ge=0, le=0.9, description="The adapters' share of the budget; chosen from sizes and budgets if unset."
    )
    calibration_share: float = Field(
        0.0,
        ge=0,
        le=0.5,
        description="Taken first, for a last round that calibrates. If unset, 0.05 for yes-or-no labels and 0.01 for "
        "more classes, in a job of 10 rounds or more with no validation file or feedback.",
    )
    fit_a: bool = added(
        False,
        "Generation: fit LoRA's A to the model on built-in text, and choose the steps from the noise. If unset, true "
        "for a job that sets no optimizer and starts from no adapter.",
    )


class Defences(Strict):
    """Against memorization. None gives a formal guarantee, and none weakens one."""

    goldfish: int | None = Field(None, ge=2, description="Goldfish loss: leave one token in this many out of the loss.")
    goldfish_context: int = Field(13, ge=1, le=1024, description="Tokens whose hash decides which.")
    gradient_clip: Norm | None = Field(None, description="Bound on the norm of each step's whole gradient.")
    weight_noise: Positive | None = Field(None, le=1, description="Deviation of Gaussian noise on each round's update.")
    neftune: Positive | None = Field(None, le=1000, description="NEFTune's alpha: noise on the token embeddings.")


class Server(Strict):
    optimizer: Literal["average", "adam"] = Field("average", description="What the server does with the mean update.")
    learning_rate: Rate | None = Field(None, description="Server's rate: 1 for `average` and 0.01 for `adam` if unset.")
    fraction: Share = Field(1.0, description="Share of the sites that train in each round.")
    quorum: Count | None = Field(None, description="Updates that a round needs; over half of those asked if unset.")
    timeout: Positive = Field(3600.0, description="Seconds to wait for the sites in each exchange.")
    evaluate_every: int = Field(1, ge=0, description="Rounds between evaluations at the sites; 0 for only at the end.")
    wire_dtype: Literal["float32", "float16"] = Field("float32", description="Type in which updates leave the sites.")
    secure_sum: bool = Field(False, description="Sites mask their updates, so that the server sees only their sum.")


class Feedback(Strict):
    """While the score is worse than the threshold, each round multiplies the noise by `factor`."""

    metric: Metric = Field("accuracy", description="The utility proxy.")
    threshold: float = Field(description="Noise is lowered after a round that scores worse than this.")
    factor: float = Field(0.9, gt=0, lt=1, description="Multiplies the noise each time.")
    floor: float = Field(0.5, ge=0.05, le=1, description="Lowest share of the planned noise.")
    source: Literal["validation", "sites"] = Field(
        "validation", description="The server's public validation set, or the scores that sites release."
    )
    statistic: Literal["mean", "worst", "spread"] = Field(
        "mean", description="What is held against the threshold. A spread is worse the larger it is."
    )
    over: Literal["sites", "groups"] = Field("sites", description="`groups` are the values of the `group` column.")


class Compute(Strict):
    """How a machine does the work. It never travels: each site and the server have their own."""

    device: str = Field("auto", pattern=DEVICE_PATTERN, description="`auto` is CUDA if present, else CPU.")
    precision: Literal["auto", "bf16", "fp32"] = Field(
        "auto", description="Type of the frozen weights, or under `full` of the products; `auto` is bf16 where fast."
    )
    micro_batch_tokens: Count | None = Field(None, description="Tokens in one pass; chosen for the device if unset.")
    checkpointing: bool = Field(False, description="Recompute activations in the backward pass, to save memory.")
    quantize: Literal["none", "4bit"] = Field("none", description="`4bit` is QLoRA, through the `qlora` extra.")
    cache_mb: int = Field(2048, ge=0, description="Memory for the outputs of frozen lower layers, shared by all sites.")
    stream: bool = added(False, "Read the frozen lower layers from disk one at a time, and keep their outputs on disk.")
